"""Replays healthy steps, to show that a bad one of this script could be replayed too."""

from probe_guard import messages
from probe_guard.case import Case
from probe_guard.scan import same_bits
from probe_runner.observing import Session, Taping


class Verifier:
    def __init__(self, session: Session, taping: Taping) -> None:
        self._session = session
        self._taping = taping
        self._verified = 0

    def verify(self, case: Case) -> None:
        outcome = self._taping.rerun(case.tape, compiled=True, together=case.together)
        weights = [w for w in self._session.parameters().values() if id(w) in outcome.gradients]
        live = [each.grad for each in weights if each.grad is not None]
        again = [outcome.gradients[id(each)] for each in weights if each.grad is not None]
        # A GradScaler has unscaled the run's gradients by now, and DDP has averaged them.
        are_own = case.tape.scale is None and (self._session.world_size == 1 or case.together)
        if outcome.error is not None:
            why = messages.why_not(outcome.error, case.tape)
        elif not case.has_the_loss_of(outcome):
            why = "its loss differs"
        elif are_own and not same_bits(live, again):
            why = "its gradients differ"
        else:
            self._verified += 1
            self._session.report(messages.verified(self._verified, are_own), "verified")
            return
        self._session.report(messages.unverified(case.step, why), ("unverified", why))
