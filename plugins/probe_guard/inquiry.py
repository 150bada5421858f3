"""A bad number is only a suspicion. The inquiry replays the step, and reports what it shows."""

import math

import torch

from probe_guard import messages
from probe_guard.case import Case, PastUpdate
from probe_guard.options import Options
from probe_guard.ranks import any_rank, is_sharded
from probe_guard.sample import sample_details
from probe_guard.suspects import Screen, Suspect
from probe_guard.verify import Verifier
from probe_runner.observing import Outcome, Session, Taping
from probe_runner.plugin import Finding


class Inquiry:
    def __init__(self, session: Session, options: Options, taping: Taping, screen: Screen) -> None:
        self._session = session
        self._options = options
        self._taping = taping
        self._screen = screen
        self._is_closed = self._has_excused_a_fault = False
        self._verifier = Verifier(session, taping)

    def hold(self, case: Case) -> None:
        if self._is_closed and not case.together:
            # The weights are spoilt from here on, and every step would be blamed.
            for suspect in case.suspects:
                self._screen.accept(suspect)
            return
        if case.first("weight") and self._has_excused_a_fault:
            self._is_closed = True
            self._session.note(messages.spoilt_by_ignored(case.step))
        elif weight := case.first("weight"):
            self._blame_last_write(case, weight)
        elif case.suspects and all(each.role == "written" for each in case.suspects):
            self._trace_write(case)
        elif obstacle := self._obstacle(case):
            self._conclude_without_origin(case, obstacle)
        elif case.suspects or case.elsewhere or case.crash:
            self._trace(case)
            if case.together:
                self._save_shards(case)
        else:
            self._verifier.verify(case)

    def _save_shards(self, case: Case) -> None:
        """A replay needs every rank's shards, also those of a rank that found nothing itself."""
        [is_over] = any_rank([self._is_closed], case.weights)
        if is_over and not self._is_closed:
            self._close(case, Finding("info", "replayed", "", step=case.step))

    def _obstacle(self, case: Case) -> str | None:
        weights = [each for model in case.tape.models.values() for each in model.parameters()]
        # DeepSpeed's ZeRO 3 marks its weights. Its hooks would gather them again in a replay.
        if case.has_masters or any(hasattr(each, "ds_id") for each in weights):
            return "its trainer owns the backward and the weights"
        if is_sharded(weights) and not case.together:
            return "a sharded model is replayed only at an update, and only if all its ranks can"
        return case.tape.gap

    def _trace(self, case: Case) -> None:
        tries_scale = case.scale != 1 and not case.together
        if tries_scale and not case.is_bad_in(self._taping.rerun(case.tape, scale=case.scale)):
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
        elif case.tape.last_compiled() and outcome.error is None and not case.is_bad_in(outcome):
            self._blame_compiler(case)
        else:
            self._conclude_without_origin(case, messages.why_not(outcome.error, case.tape))

    def _trace_write(self, case: Case) -> None:
        """If this shows no origin, the next check still finds any weight that the write spoils."""
        found: list[Finding] = []
        if not self._obstacle(case):
            found = self._taping.trace_write(case.tape, case.write, case.step).findings
        if any(each.kind == "origin" and not self._session.ignores(each) for each in found):
            self._close(case, Finding("info", "replayed", "", step=case.step), has_capsule=False)
        for suspect in case.suspects:
            self._screen.accept(suspect)

    def _is_harmless(self, case: Case, outcome: Outcome) -> bool:
        """Whether the tracer saw the same bad values, and found that they do no harm."""
        if any(each.is_certain for each in case.suspects) or case.crash:
            return False
        are_unused = all(each.role == "scalar" for each in case.suspects)
        return outcome.error is None and (are_unused or case.is_bad_in(outcome))

    def _accept(self, case: Case) -> None:
        for suspect in case.suspects:
            self._has_excused_a_fault |= suspect.is_certain
            self._screen.accept(suspect)
            self._session.note(messages.accepted(suspect, case.step))

    def _replayed(self, case: Case, outcome: Outcome) -> Finding:
        """What the guard knows beside the tracer's finding. `analyze` joins the two."""
        finding = Finding("info", "replayed", "", step=case.step)
        if case.losses and case.scale == 1:
            finding.details["same_loss"] = case.has_the_loss_of(outcome)
        if case.skips:
            finding.details["skips"] = case.skips
        if case.tape.has_untaped_activation():
            self._session.note(messages.UNTAPED_ACTIVATION)
        if not case.together and case.is_bad_in(outcome):
            self._session.report(finding, "verdict")
            self._session.flush()
            finding.details.update(sample_details(self._taping, case, outcome))
        return finding

    def _blame_compiler(self, case: Case) -> None:
        # Compiled code may hold collectives, which one rank must not run by itself.
        alone = self._session.world_size > 1 and not case.together
        outcome = None if alone else self._taping.rerun(case.tape, compiled=True, scale=case.scale)
        if outcome is not None and not case.is_bad_in(outcome):
            self._conclude_without_origin(case, "the replay was clean, compiled and eager")
        elif case.suspects:
            place = outcome and outcome.first_bad or case.tape.last_compiled()
            self._close(case, messages.compiled_only(case, place, outcome), is_compiled=True)

    def _blame_last_write(self, case: Case, suspect: Suspect) -> None:
        """The gradients were clean, so the last update made the value. Its inputs are gone."""
        weight, past, by_hand = suspect.tensor, case.past_update, self._taping.weight_write
        if weight is None or past is None or not self._blames_optimizer(case, weight, past):
            named = self._session.parameters().items()
            name = next((name for name, each in named if each is weight), "")
            writes = [(each.step, each.stack) for each in (past, by_hand) if each is not None]
            step, stack = max(writes, key=lambda each: each[0], default=(case.step, ()))
            finding = messages.spoilt_weight(suspect, name, step, stack)
            self._close(case, finding, has_capsule=False)

    def _blames_optimizer(self, case: Case, weight: torch.Tensor, past: PastUpdate) -> bool:
        """Try the update again from the state that it left, which likely fails in the same op."""
        optimizer = case.optimizer_of(weight)
        if optimizer is None or is_sharded([weight]):
            return False
        # That update's gradient is gone. Unless it was zero, the present one stands in for it.
        gradient = None if past.gradient_norms.get(-id(weight)) == 0 else weight.grad
        found = self._taping.trace_update(
            optimizer, weight, gradient, past.stack, past.step
        ).findings
        origins = [each for each in found if each.kind == "origin"]
        if origins and all(map(self._session.ignores, origins)):
            self._accept(case)
        elif origins:
            likely = Finding("info", "replayed", "", step=past.step, details={"likely": True})
            self._close(case, likely, has_capsule=False)
        return bool(origins)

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
