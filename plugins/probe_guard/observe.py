"""Checks each step once, and hands a suspicious one to `Inquiry`."""

import contextlib
import math
import time
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from probe_guard import messages
from probe_guard.case import Case, PastUpdate, losses_of
from probe_guard.history import History
from probe_guard.inquiry import Inquiry
from probe_guard.options import Options
from probe_guard.ranks import any_rank, is_sharded
from probe_guard.scan import values_of
from probe_guard.suspects import Role, Screen, Suspect
from probe_runner.observing import Session, Update, tensors_in, unobserved, weights_of
from probe_runner.plugin import Finding

# A GradScaler skips a step now and then. This many in a row are worth a replay.
SKIPS_TO_REPLAY = 5
MAX_OUTPUTS = 16
HISTORY_SECONDS = 30


class _Output(NamedTuple):
    role: Role
    key: Hashable
    norm: torch.Tensor
    awaits_backward: bool


@contextlib.contextmanager
def observe(session: Session, options: Options) -> Iterator[None]:
    guard = Guard(session, options)
    yield
    guard.finish()


class Guard:
    def __init__(self, session: Session, options: Options) -> None:
        self._session = session
        self._options = options
        # Before `tape`, so that these handlers see a tape before it is cut.
        session.subscribe(
            before_backward=self.before_backward,
            after_backward=self.after_backward,
            before_update=self.before_update,
            after_update=self.after_update,
            step_end=self.step_end,
        )
        self._taping = session.tape(self)
        self._screen = Screen(session)
        self._inquiry = Inquiry(session, options, self._taping, self._screen)
        self._history = History()
        self._history_due = 0.0
        self._losses: list[torch.Tensor] = []
        self._outputs: list[_Output] = []
        self._clipped_norm: torch.Tensor | None = None
        self._has_gradients = False
        self._checked: set[int] = set()
        self._past_update: PastUpdate | None = None
        self._skips = self._applied = 0
        self._skips_in_a_row: dict[int, int] = {}
        self._spike: Finding | None = None
        self._recorded_step = -1

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        # A loss may mask what an output holds, so from here on the loss speaks for the outputs.
        self._outputs = [each for each in self._outputs if not each.awaits_backward]
        self._losses += losses_of(roots)

    def after_backward(self) -> None:
        self._has_gradients = True
        self._checked.clear()
        if not self._taping.optimizers():  # The script updates its weights by hand.
            self._check()

    def gradients_ready(self) -> None:
        self._has_gradients = True
        if self._losses:
            self._check()

    def clipped(self, norm: torch.Tensor) -> None:
        self._clipped_norm = values_of(norm)

    def before_write(self, write: Any, values: list[torch.Tensor]) -> None:
        """This is the last chance to replay what made the values, so they are read at once."""
        is_due = self._is_check_due()
        # On an accelerator, a check only for their sake would cost one more wait in each step.
        read = [v for v in map(values_of, values) if v is not None and (is_due or v.is_cpu)]
        if read:
            key = self._session.site()[:2]
            norms = self._session.readings.begin_norms(read)
            self._outputs += [_Output("written", key, norm, False) for norm in norms]
            self._check(write=write)

    def model_returned(self, model: Any, result: Any) -> None:
        awaits_backward = torch.is_grad_enabled()
        outputs = [each for each in map(values_of, tensors_in(result)) if each is not None]
        for index, norm in enumerate(self._session.readings.begin_norms(outputs[:MAX_OUTPUTS])):
            self._outputs.append(_Output("output", (id(model), index), norm, awaits_backward))
        self._session.count_observed()

    def tested(self, scalar: torch.Tensor) -> None:
        self._watch_scalar("tested", scalar)

    def _watch_scalar(self, key: Hashable, scalar: torch.Tensor) -> None:
        if (values := values_of(scalar)) is not None and not values.dim():
            with unobserved():
                self._outputs.append(_Output("scalar", key, values.clone(), False))

    def bad_number_read(self, value: float) -> None:
        key = self._session.site()[:2]
        if self._screen.is_new(key, value):
            self._open(Case([Suspect("number", key, value)], self._taping.tape, self._session.step))

    def before_update(self, update: Update) -> None:
        if id(update.optimizer) not in self._checked:
            self._check(update)

    def after_update(self, update: Update) -> None:
        self._checked.discard(id(update.optimizer))
        self._losses, self._has_gradients = [], False  # LBFGS has gone on to other weights.
        if not update.skipped:
            self._past_update = PastUpdate(
                self._taping.place, update.step, self._screen.gradient_norms
            )
            self._screen.read_updated(weights_of(update.optimizer))

    def tape_ends(self) -> None:
        tape = self._taping.tape
        # With no backward, a loss would be seen only when its sum over many rounds is read.
        for entry, scalar in tape.live_scalars() if self._outputs and not tape.has_backward else ():
            self._watch_scalar(entry.name, scalar)
        if self._is_check_due():
            self._check()

    def _is_check_due(self) -> bool:
        return bool(self._losses or self._outputs or self._has_gradients)

    def step_end(self, step: int) -> None:
        if self._session.closing:
            self._check(is_last=True)
        elif not self._taping.tape.has_graph or not self._taping.optimizers():
            self.tape_ends()
        if time.monotonic() > self._history_due:
            self._write_history()

    def _check(
        self, update: Update | None = None, is_last: bool = False, write: Any = None
    ) -> None:
        taping, session = self._taping, self._session
        case = Case([], taping.tape, session.step, self._losses, taping.place)
        case.weights = self._weights() if update or self._has_gradients or is_last else []
        case.optimizers, case.past_update = taping.optimizers(), self._past_update
        case.write = write
        case.crash = session.crash if is_last else None
        try:
            loss, norm = self._read(case, update)
        except torch.AcceleratorError:
            session.report(messages.device_failed(case), "device_error")
            raise
        self._losses, self._outputs, self._clipped_norm, self._has_gradients = [], [], None, False
        if update is not None:
            self._judge_update(case, update)
        self._record(case, loss, norm)
        is_verified = self._options.verify_replay and case.losses
        if case.suspects or case.together or case.crash or is_verified:
            self._open(case)

    def _read(self, case: Case, update: Update | None) -> tuple[float | None, float | None]:
        """Fill in the suspects, with one wait. Return the loss and the gradient norm, unscaled."""
        scale = case.tape.scale.copy if case.tape.scale else None
        scalars = {
            "losses": self._losses,
            "outputs": [each.norm for each in self._outputs],
            "clipped": [] if self._clipped_norm is None else [self._clipped_norm.reshape(())],
            "scale": [] if scale is None else [scale.reshape(())],
        }
        graded = self._with_gradients(update, case.weights)
        written = self._taping.take_written()
        self._screen.read_again(written)
        weights = list({id(each): each for each in case.weights + written}.values())
        check = self._screen.check(weights, graded, case.tape.buffers(), scalars)
        losses, outputs = check.numbers["losses"], check.numbers["outputs"]
        suspects = [Suspect("loss", "loss", each) for each in losses]
        suspects += [Suspect(o.role, o.key, n) for o, n in zip(self._outputs, outputs, strict=True)]
        case.suspects = check.suspects + [
            s for s in suspects if self._screen.is_new(s.key, s.value)
        ]
        divisor = next(iter(check.numbers["scale"]), 1) or math.nan
        norm = next(iter(check.numbers["clipped"]), check.gradient_norm)
        if norm is not None and update is not None and update.grad_scale is not None:
            norm /= divisor  # A fused optimizer unscales the gradients only as it steps.
        return sum(losses) / divisor if losses else None, norm

    def _weights(self) -> list[torch.Tensor]:
        weights = [weight for each in self._taping.optimizers() for weight in weights_of(each)]
        return weights or [w for w in self._session.parameters().values() if w.requires_grad]

    def _with_gradients(self, update: Update | None, weights: list[torch.Tensor]) -> list[Any]:
        """All optimizers' gradients are checked at once, before the first update writes."""
        if self._taping.tape.scale is None and not (update and update.skipped):
            self._checked.update(map(id, self._taping.optimizers()) if update else ())
            return weights if update or self._has_gradients else []
        # Another optimizer's gradients are still scaled, and may overflow and be skipped.
        return list(update.parameters()) if update else []

    def _judge_update(self, case: Case, update: Update) -> None:
        case.has_masters = bool(update.copies)
        self._applied += not update.skipped
        in_a_row = self._skips_in_a_row.get(id(update.optimizer), 0) + 1 if update.skipped else 0
        self._skips_in_a_row[id(update.optimizer)] = in_a_row
        if update.skipped:
            self._skips += 1
            self._session.report(messages.skips(self._skips, case.step), "skips")
            # Only the forward's faults count, unless the skipping does not end.
            if in_a_row % SKIPS_TO_REPLAY == 0:
                case.skips = in_a_row
            else:
                case.suspects = [each for each in case.suspects if each.role != "gradient"]
        if is_sharded(case.weights):
            can_replay = not (case.first("weight") or case.tape.gap)
            case.elsewhere, cannot = any_rank([bool(case.suspects), not can_replay], case.weights)
            case.together = (case.elsewhere or self._options.verify_replay) and not cannot

    def _open(self, case: Case) -> None:
        self._taping.later(lambda: self._inquiry.hold(case))

    def _record(self, case: Case, loss: float | None, norm: float | None) -> None:
        if loss is None or case.step == self._recorded_step:
            return
        self._recorded_step = case.step
        for name, value in (("loss", loss), ("gradient norm", norm)):
            rise = self._history.add(case.step, name, value)
            if value is not None and rise >= self._options.spike_factor:
                self._report_spike(case, name, value, rise)

    def _report_spike(self, case: Case, name: str, value: float, rise: float) -> None:
        if self._spike is None:
            spike = self._spike = messages.spike(name, value, rise, case.step)
            if self._options.capsule_on_spike:
                self._taping.later(lambda: self._inquiry.save_capsule(case, spike, "spike"))
        elif self._spike.details["last_step"] != case.step:
            self._spike.details["count"] += 1
            self._spike.details["last_step"] = case.step
        self._session.report(self._spike, "spike")

    def _write_history(self) -> None:
        self._history_due = time.monotonic() + HISTORY_SECONDS
        if self._recorded_step >= 0:
            self._history.write(self._session.folder())

    def finish(self) -> None:
        if self._skips and not self._applied:
            self._session.note(f"A GradScaler skipped all {self._skips} steps: no update was seen.")
        self._write_history()
