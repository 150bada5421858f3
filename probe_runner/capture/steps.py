"""Decides where steps begin and end, and numbers the calls within one."""

from collections.abc import Callable


class Clock:
    """`on_end` gets the step that ends, and `on_move` is called once another one is current."""

    def __init__(
        self, step_on: str, on_end: Callable[[int], None], on_move: Callable[[], None]
    ) -> None:
        self.step = 0
        self.optimizers: set[int] = set()
        self.after_backward = False
        self._step_on = step_on
        self._on_end = on_end
        self._on_move = on_move
        self._counters: dict[str, int] = {}
        self._other_counters: dict[str, int] = {}
        self._model_called = False
        self._worked = False
        self._stepped_since_forward: set[int] = set()
        self._reopened = False

    @property
    def steps_begun(self) -> int:
        return self.step + (self._worked or self._reopened)

    @property
    def waits_for_optimizer(self) -> bool:
        return self._step_on == "auto" and not self.optimizers

    def count(self, key: str) -> int:
        number = self._counters.get(key, 0)
        self._counters[key] = number + 1
        return number

    def model_called(self) -> None:
        self._leave_reopened()
        self._stepped_since_forward.clear()
        if self._model_called and (self._step_on == "forward" or self.waits_for_optimizer):
            self.end_step()
        self._model_called = self._worked = True
        self.after_backward = False

    def backward_begins(self) -> None:
        if 0 < len(self._stepped_since_forward) < len(self.optimizers):
            # An optimizer has not stepped since the forward, so the step is not over yet.
            self._reopen()
        self._worked = True

    def update_begins(self, optimizer: int) -> None:
        self.optimizers.add(optimizer)
        if optimizer in self._stepped_since_forward:
            self._leave_reopened()
            self._stepped_since_forward.clear()
        elif self._stepped_since_forward:
            self._reopen()
        self._worked = True

    def update_ends(self, optimizer: int) -> None:
        self.after_backward = False
        if self._step_on == "auto":
            self._stepped_since_forward.add(optimizer)
            self.end_step()

    def end_step(self) -> None:
        self._on_end(self.step)
        if not self._reopened:
            self._other_counters = {}
        self._model_called = self._worked = self._reopened = False
        self._move(1)

    def _reopen(self) -> None:
        # A step ends at the first optimizer, so that loading the next batch counts as the next
        # step. Only when a second optimizer follows does it turn out that the step went on.
        if not self._reopened:
            self._reopened = True
            self._move(-1)

    def _leave_reopened(self) -> None:
        if self._reopened:
            self.end_step()

    def _move(self, by: int) -> None:
        self._counters, self._other_counters = self._other_counters, self._counters
        self.step += by
        self._on_move()
