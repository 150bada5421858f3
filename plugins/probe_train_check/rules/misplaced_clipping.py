"""A clip of gradients that are still scaled, or of none that will be applied."""

from collections import Counter

from torch.amp import GradScaler

from probe_runner.observing import Site, readable
from probe_runner.plugin import counted
from probe_train_check.facts.gradients import Applied, Clip
from probe_train_check.rule import OCCURRENCES, Rule

# A limit that was multiplied by the loss scale on purpose comes out far above this.
MAX_EFFECTIVE_LIMIT = 1e-3


class MisplacedClipping(Rule):
    kind = "misplaced_clipping"
    purpose = "Gradients are clipped after the backward pass and unscaling, and before the update."
    reason = "The script clips no gradients."

    def start(self) -> None:
        self._clips = 0
        self._scaled: Counter[Site] = Counter()
        self._idle: Counter[Site] = Counter()
        self._in_step: Clip | None = None  # This step's first clip that met gradients, or any.
        self._knows_scale = False
        self.loop.follow(GradScaler, "get_scale", before=self._scale_read)

    def _scale_read(self, _: GradScaler) -> None:
        self._knows_scale = True

    def clipped(self, clip: Clip) -> None:
        if self._in_step is None or (clip.pending and not self._in_step.pending):
            self._in_step = clip
        if clip.scaler is not None and self._scaled[clip.site] < OCCURRENCES:
            knows_scale = self._knows_scale
            self._check_scale(clip, clip.scaler.get_scale(), knows_scale)
            self._knows_scale = knows_scale  # That call was not the script's.

    def _check_scale(self, clip: Clip, scale: float, knows_scale: bool) -> None:
        may_be_meant = clip.limit > MAX_EFFECTIVE_LIMIT * scale
        if scale <= max(1, clip.limit) or (may_be_meant and knows_scale):
            return
        norm = None if clip.norm is None else readable(clip.norm)
        if norm is not None and not float(norm) > clip.limit:
            return
        self._scaled[clip.site] += 1
        if self._scaled[clip.site] == OCCURRENCES:
            excuse = " That is deliberate if the limit allows for the scale." * may_be_meant
            self.fail(
                "medium" if may_be_meant else "high",
                clip.site,
                f"Gradients were clipped to {clip.limit:g} while still multiplied by the loss "
                f"scale of {scale:g}, so the limit in effect was {clip.limit / scale:.2g}.{excuse}",
                "Call scaler.unscale_(optimizer) before clipping.",
            )

    def updated(self, applied: Applied) -> None:
        if not applied.parameters:
            return
        clip, self._in_step = self._in_step, None
        if clip is None:
            return
        self._clips += 1
        self.checked = f"The clips of {counted(self._clips, 'update')}."
        if not clip.pending:
            self._idle[clip.site] += 1

    def review(self) -> None:
        for site, count in self._idle.items():
            # One clip that came too early is chance. Half of them or more are the loop's order.
            if count >= OCCURRENCES and 2 * count >= self._clips:
                self.fail(
                    "high",
                    site,
                    f"In {counted(count, 'step')}, the clip met no gradient that was still to be "
                    "applied, so the updates went unclipped.",
                    "Clip between backward() and optimizer.step(), and pass model.parameters() "
                    "anew each time.",
                    count=count,
                )
