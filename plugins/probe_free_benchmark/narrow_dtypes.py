"""Runs the checks for what a narrow dtype loses where no call is unstable."""

from probe_free_benchmark.casts import Casts
from probe_free_benchmark.integers import LargeIntegers
from probe_free_benchmark.small_steps import SmallSteps
from probe_runner.observing import Call, Session, unobserved


class NarrowDtypes:
    """Give it API calls or kernels: it follows one call at a time, so they must not nest."""

    def __init__(self, session: Session) -> None:
        self.small_steps = SmallSteps(session)
        self.integers = LargeIntegers(session)
        self._casts = Casts(session)
        self._call: Call | None = None
        self._following: list[SmallSteps | Casts | LargeIntegers] = []

    def before(self, call: Call) -> None:
        if call.custom or call.collective:
            return
        # Of an API call's backward, only the gradients that go in and come out are known.
        checks = (self._casts, self.small_steps, self.integers)[: 1 if call.func is None else 3]
        self._call, self._following = call, [each for each in checks if each.follows(call)]
        if self._following and call.func is not None:
            with unobserved():
                for check in self._following:
                    check.before(call)

    def after(self, call: Call) -> None:
        if call is self._call and self._following:
            with unobserved():
                for check in self._following:
                    check.after(call)
        self._call = None
