"""A bad number is only a suspicion. The inquiry replays the step, and reports what it shows."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from probe_guard import messages
from probe_guard.options import Options
from probe_guard.ranks import any_rank, is_sharded
from probe_guard.sample import faulty_sample
from probe_guard.scan import is_bad, same_bits, values_of
from probe_guard.suspects import Screen, Suspect
from probe_runner.observing import Session
from probe_runner.plugin import Finding

# A scale this much lower cures any overflow, so what is still bad then is a real fault.
LOWER_SCALE = 2.0**-30


class PastUpdate(NamedTuple):
    optimizer: weakref.ref[Optimizer]
    stack: Sequence[Any]
    step: int


@dataclass
class Case:
    """A suspicious step. `stack` is where the script was at the check.

    skips        how many steps in a row a GradScaler has skipped, if that is the suspicion
    together     whether every rank replays now
    elsewhere    whether any rank that shares the weights has a suspicion
    has_masters  whether a trainer such as DeepSpeed owns the backward and the weights
    """

    suspects: list[Suspect]
    tape: Any
    step: int
    losses: Sequence[torch.Tensor] = ()
    stack: Sequence[Any] = ()
    weights: list[torch.Tensor] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    past_update: PastUpdate | None = None
    crash: BaseException | None = None
    skips: int = 0
    together: bool = False
    elsewhere: bool = False
    has_masters: bool = False

    def first(self, *roles: str) -> Suspect | None:
        return next((s for role in roles for s in self.suspects if s.role == role), None)

    def optimizer_of(self, weight: torch.Tensor) -> Optimizer | None:
        for optimizer in self.optimizers:
            if any(each is weight for group in optimizer.param_groups for each in group["params"]):
                return optimizer
        return None

    @property
    def scale(self) -> float:
        return LOWER_SCALE if self.skips and not self.first("loss") else 1


class Inquiry:
    def __init__(self, session: Session, options: Options, taping: Any, screen: Screen) -> None:
        self._session = session
        self._options = options
        self._taping = taping
        self._screen = screen
        self._is_closed = self._has_excused_a_fault = False
        self._verified = 0

    def hold(self, case: Case) -> None:
        if self._is_closed and not case.together:
            return  # The weights are spoilt from here on, and every step would be blamed.
        if case.first("weight") and self._has_excused_a_fault:
            self._is_closed = True
            self._session.note(messages.spoilt_by_ignored(case.step))
        elif weight := case.first("weight"):
            self._blame_last_write(case, weight)
        elif obstacle := self._obstacle(case):
            self._conclude_without_origin(case, obstacle)
        elif case.suspects or case.elsewhere or case.crash:
            self._trace(case)
            if case.together:
                self._save_shards(case)
        else:
            self._verify(case)

    def _save_shards(self, case: Case) -> None:
        """A replay needs every rank's shards, also those of a rank that found nothing itself."""
        [is_over] = any_rank([self._is_closed], case.weights)
        if is_over and not self._is_closed:
            self._close(case, Finding("info", "replayed", "", step=case.step))

    def _obstacle(self, case: Case) -> str | None:
        weights = [each for model in case.tape.models.values() for each in model.parameters()]
        if case.has_masters:
            return "its trainer owns the backward and the weights"
        if is_sharded(weights) and not case.together:
            return "a sharded model is replayed only at an update, and only if all its ranks can"
        return case.tape.gap

    def _trace(self, case: Case) -> None:
        tries_scale = case.scale != 1 and not case.together
        if tries_scale and not self._is_bad(case, self._taping.rerun(case.tape, scale=case.scale)):
            return  # An overflow, which the GradScaler is about to cure.
        gradient, update = case.first("gradient"), None
        if gradient is not None and gradient.tensor is not None:
            update = case.optimizer_of(gradient.tensor), gradient.tensor, case.stack
        outcome = self._taping.trace(
            case.tape, case.step, together=case.together, scale=case.scale, then_update=update
        )
        origins = [each for each in outcome.findings if each.kind in ("origin", "received")]
        if origins and not all(map(self._session.ignores, origins)):
            self._close(case, self._replayed(case, outcome))
        elif origins or self._is_harmless(case, outcome):
            self._accept(case)
        elif (
            case.tape.last_compiled() and outcome.error is None and not self._is_bad(case, outcome)
        ):
            self._blame_compiler(case)
        else:
            self._conclude_without_origin(case, messages.why_not(outcome.error, case.tape))

    def _is_harmless(self, case: Case, outcome: Any) -> bool:
        """Whether the tracer saw the same bad values, and found that they do no harm."""
        if any(each.is_certain for each in case.suspects) or case.crash:
            return False
        return outcome.error is None and self._is_bad(case, outcome)

    def _is_bad(self, case: Case, outcome: Any) -> bool:
        """Whether a replay's numbers are bad where the step's were."""
        gradients = [
            outcome.gradients.get(id(s.tensor)) for s in case.suspects if s.tensor is not None
        ]
        buffers = [outcome.buffers.get(each.key) for each in case.suspects]
        outputs = outcome.outputs if case.first("output") else []
        numbers = outcome.numbers if case.first("number") else []
        bad_number = not all(map(math.isfinite, numbers))
        return bad_number or is_bad([*outcome.losses, *gradients, *buffers, *outputs])

    def _accept(self, case: Case) -> None:
        for suspect in case.suspects:
            self._has_excused_a_fault |= suspect.is_certain
            self._screen.accept(suspect)
            self._session.note(messages.accepted(suspect, case.step))

    def _replayed(self, case: Case, outcome: Any) -> Finding:
        """What the guard knows beside the tracer's finding. `analyze` joins the two."""
        finding = Finding("info", "replayed", "", step=case.step)
        if case.losses and case.scale == 1:
            finding.details["same_loss"] = same_bits(case.losses, _sums(outcome.losses))
        if case.skips:
            finding.details["skips"] = case.skips
        if case.tape.has_untaped_activation():
            self._session.note(messages.UNTAPED_ACTIVATION)
        if not case.together and self._is_bad(case, outcome):
            self._session.report(finding, "verdict")
            self._session.flush()
            finding.details.update(self._sample(case, outcome))
        return finding

    def _sample(self, case: Case, outcome: Any) -> dict[str, int]:
        def is_clean_with(change: Any) -> bool:
            changed = self._taping.rerun(case.tape, scale=case.scale, change=change)
            return changed.error is None and not self._is_bad(case, changed)

        size = case.tape.batch_size
        sample = faulty_sample(size, is_clean_with)
        if sample is None:
            return {}
        bad = [index for index, loss in enumerate(outcome.losses) if is_bad([loss])]
        which = {"batch": bad[0]} if bad else {}
        return {"sample": sample, "batch_size": size, "batches": len(outcome.losses), **which}

    def _blame_compiler(self, case: Case) -> None:
        # Compiled code may hold collectives, which one rank must not run by itself.
        alone = self._session.world_size > 1 and not case.together
        outcome = None if alone else self._taping.rerun(case.tape, compiled=True, scale=case.scale)
        if outcome is not None and not self._is_bad(case, outcome):
            self._conclude_without_origin(case, "the replay was clean, compiled and eager")
        elif case.suspects:
            place = outcome and outcome.first_bad or case.tape.last_compiled()
            self._close(case, messages.compiled_only(case, place, outcome), is_compiled=True)

    def _blame_last_write(self, case: Case, suspect: Suspect) -> None:
        """The gradients were clean, so the last update made the value. Its inputs are gone."""
        past, write, weight = case.past_update, self._taping.weight_write, suspect.tensor
        assert weight is not None
        named = self._session.parameters().items()
        name = next((name for name, each in named if each is weight), "")
        by_hand = write is not None and (past is None or write.step > past.step)
        optimizer = case.optimizer_of(weight)
        if past is not None and optimizer is not None and not is_sharded([weight]):
            found = self._taping.trace_update(optimizer, weight, past.stack, past.step).findings
            if any(each.kind == "origin" for each in found):
                likely = Finding("info", "replayed", "", step=past.step, details={"likely": True})
                if all(map(self._session.ignores, found)):
                    return self._accept(case)
                return self._close(case, likely, has_capsule=False)
        step, stack = (write.step, write.stack) if by_hand else (None, ())
        if not by_hand and past is not None:
            step, stack = past.step, past.stack
        finding = messages.spoilt_weight(suspect, name, case.step if step is None else step, stack)
        return self._close(case, finding, has_capsule=False)

    def _conclude_without_origin(self, case: Case, why: str) -> None:
        suspect = case.first("loss", "gradient", "buffer", "output")
        if suspect is not None and (suspect.is_certain or math.isnan(suspect.value)):
            self._close(case, messages.unreproduced(suspect, case, why))
        else:
            for each in case.suspects:
                self._screen.accept(each)
                self._session.note(messages.not_judged(each, case.step, why))

    def _close(
        self, case: Case, finding: Finding, has_capsule: bool = True, is_compiled: bool = False
    ) -> None:
        session = self._session
        if self._is_closed:
            return
        session.report(finding, "verdict" if not session.ignores(finding) else finding.kind)
        if session.ignores(finding):
            self._accept(case)
            return
        self._is_closed = True
        session.flush()  # The finding must outlive a kill or a full disk.
        if has_capsule:
            self.save_capsule(case, finding, "verdict", is_compiled)
        if self._options.stop:
            session.stop(f"step {finding.step} made a NaN or Inf.")
        else:
            session.note(f"The run went on after step {case.step}, and was no longer checked.")

    def save_capsule(
        self, case: Case, finding: Finding, key: str, is_compiled: bool = False
    ) -> None:
        session, budget = self._session, self._options.capsule_budget_mb * 1e6
        if not budget or case.tape.gap or case.has_masters:
            return
        try:
            capsule, left_out = self._taping.save(
                case.tape,
                session.folder(),
                budget,
                step=case.step,
                at_fault=finding.kind != "unreproduced",
                is_bad=finding.kind != "spike",
                together=case.together,
                compiled=is_compiled,
                scale=case.scale,
            )
        except Exception as error:  # Whatever goes wrong here must not cost the finding.
            session.note(messages.no_capsule(error))
            return
        finding.details["capsule"] = str(capsule)
        session.report(finding, key)
        if left_out:
            session.note(messages.left_out(left_out))

    def _verify(self, case: Case) -> None:
        """Replay a healthy step, to show that a bad one of this script could be replayed too."""
        outcome = self._taping.rerun(case.tape, compiled=True, together=case.together)
        weights = [w for w in self._session.parameters().values() if id(w) in outcome.gradients]
        live = [each.grad for each in weights if each.grad is not None]
        again = [outcome.gradients[id(each)] for each in weights if each.grad is not None]
        # A GradScaler has unscaled the run's gradients by now, and DDP has averaged them.
        are_own = case.tape.scale is None and (self._session.world_size == 1 or case.together)
        if outcome.error is not None:
            why = messages.why_not(outcome.error, case.tape)
        elif not same_bits(case.losses, _sums(outcome.losses)):
            why = "its loss differs"
        elif are_own and not same_bits(live, again):
            why = "its gradients differ"
        else:
            self._verified += 1
            self._session.report(messages.verified(self._verified, are_own), "verified")
            return
        self._session.report(messages.unverified(case.step, why), ("unverified", why))


def _sums(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each.sum() for each in map(values_of, roots) if each is not None]
