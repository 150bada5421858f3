"""Decides where steps begin and end, and numbers the calls within one."""

from collections.abc import Callable, Set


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
        # Whether a backward has run since the last update, and the tensors updated since then.
        self.has_gradients = False
        self._updated: set[int] = set()
        # These find the steps of a script without an optimizer. `_models` were called in this step,
        # and `_recorded_graph` says that one ran with gradients on. `_trained` says that the step's
        # last backward has run, and `_ever_trained` that this has happened in any step.
        self._models: set[int] = set()
        self._recorded_graph = self._trained = self._ever_trained = False
        # In a script without modules either, the next call that uses a weight begins the next step.
        self.awaits_forward = False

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

    def model_called(self, model: int | None, records_graph: bool) -> None:
        """`model` is the id of an outermost module, or None for one that has no parameters."""
        self._leave_reopened()
        self._stepped_since_forward.clear()
        every_call = self._step_on == "forward" and self._model_called
        if every_call or self.waits_for_optimizer and self._loop_repeats(model, records_graph):
            self.end_step()
        if model is not None and self.waits_for_optimizer:
            self._models.add(model)
        self._recorded_graph |= records_graph
        self._model_called = self._worked = True
        self.after_backward = False

    def _loop_repeats(self, model: int | None, records_graph: bool) -> bool:
        """Without an optimizer, whether this call of a model begins the next step.

        A loop that updates weights by hand has one backward in each step, and may call any number
        of modules. Until the first backward, the script may as well be running inference.
        """
        if self._ever_trained or not self._model_called:
            return self._trained
        no_graph = not (records_graph or self._recorded_graph)
        return no_graph or model in self._models or not self._models and model is None

    def backward_begins(self) -> None:
        if self.awaits_forward and self.waits_for_optimizer:
            self.end_step()  # The forward that led here was not watched.
        if 0 < len(self._stepped_since_forward) < len(self.optimizers):
            # An optimizer has not stepped since the forward, so the step is not over yet.
            self._reopen()
        self._worked = True

    def backward_ends(self, is_last: bool) -> None:
        """A backward that keeps its graph is not the last of its step."""
        self.has_gradients = True
        self._updated.clear()
        if is_last and self.waits_for_optimizer:
            self._trained = self._ever_trained = True
            self.awaits_forward = not self._model_called

    def update_begins(self, optimizer: int, tensors: Set[int] = frozenset()) -> None:
        """`tensors` are the ids of what it updates. None are given for a step that is skipped."""
        self.optimizers.add(optimizer)
        # A trainer may step one optimizer once for each of its groups.
        goes_on = tensors and not self.has_gradients and self._updated.isdisjoint(tensors)
        if optimizer in self._stepped_since_forward and not goes_on:
            self._leave_reopened()
            self._stepped_since_forward.clear()
            self._updated.clear()
        elif self._stepped_since_forward:
            self._reopen()
        self._updated |= tensors
        self._worked = True

    def update_ends(self, optimizer: int) -> None:
        self.after_backward = self.has_gradients = False
        if self._step_on == "auto":
            self._stepped_since_forward.add(optimizer)
            self.end_step()

    def end_step(self) -> None:
        self._on_end(self.step)
        if not self._reopened:
            self._other_counters = {}
        self._model_called = self._worked = self._reopened = False
        self._recorded_graph = self._trained = self.awaits_forward = False
        self._models.clear()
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
