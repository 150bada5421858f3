"""Hands each event to every task that subscribed to it. One task's error ends only that task."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from probe_runner.capture.events import Call, Handlers, Update, memo_owner
from probe_runner.config.patterns import Ranges
from probe_runner.tensors.queue import ReadingQueue

_CALL_EVENTS = ("before_call", "after_call", "before_unselected", "after_unselected")
_KERNEL_EVENTS = ("before_kernel", "after_kernel")
_EVENTS = [each.name for each in dataclasses.fields(Handlers) if each.name != "views"]


@dataclass(eq=False)
class Subscriber:
    """One task's place on the bus. It gets the events of its `steps`, until it fails or is done.

    `observed` counts the events that gave the task something to check, and `observed_steps` the
    steps that it watched. A run in which `observed` stays 0 is never reported as clean.
    A `dormant` subscriber gets the events of replayed steps only, and the others all but those.
    """

    steps: Ranges
    on_failure: Callable[[Exception], None]
    handlers: list[Handlers] = field(default_factory=list)
    has_own_steps: bool = False
    dormant: bool = False
    failed: bool = False
    is_done: bool = False
    hides_update: bool = False
    observed: int = 0
    observed_steps: int = 0
    last_observed_step: int = -1

    @property
    def wants_calls(self) -> bool:
        return any(each.before_call or each.after_call for each in self.handlers)

    @property
    def wants_kernels(self) -> bool:
        return any(each.before_kernel or each.after_kernel for each in self.handlers)

    @property
    def watches_calls(self) -> bool:
        return self.wants_calls or self.wants_kernels

    @property
    def needs_modes(self) -> bool:
        return self.watches_calls or any(each.after_function for each in self.handlers)


Listeners = tuple[tuple[Subscriber, Callable[..., None]], ...]


class Bus:
    """Has an attribute for each event of `Handlers`: the listeners in the current step.

    `before_view` and `after_view` are the listeners to the kernels that only make a view.
    """

    before_call: Listeners
    after_call: Listeners
    before_unselected: Listeners
    after_unselected: Listeners
    before_kernel: Listeners
    after_kernel: Listeners
    before_view: Listeners
    after_view: Listeners
    after_module: Listeners
    after_function: Listeners
    before_custom: Listeners
    after_custom: Listeners
    before_backward: Listeners
    after_backward: Listeners
    before_update: Listeners
    after_update: Listeners
    step_end: Listeners

    # Where there is an accelerator, `accelerator.py` sets these.
    is_paused: Callable[[], bool] | None = None
    is_scripts_error: Callable[[Exception], bool] | None = None

    def __init__(self, note: Callable[[str], None]) -> None:
        self.subscribers: list[Subscriber] = []
        self.readings = ReadingQueue(note)
        self.active: list[Subscriber] = []
        self.rewire()

    def choose(self, step: int, replayed: bool) -> None:
        """From now on, send events only to the subscribers whose `steps` include this step."""
        awake = (each for each in self.subscribers if each.dormant == replayed and not each.failed)
        active = [each for each in awake if step in each.steps and not each.is_done]
        if active != self.active:
            self.active = active
            self.rewire()

    def rewire(self) -> None:
        """List each event's listeners now, so that sending one is a plain loop."""
        self.active = [each for each in self.active if not each.failed]
        for event in _EVENTS:
            setattr(self, event, self._listeners(event))
        self.before_view = self._listeners("before_kernel", views_only=True)
        self.after_view = self._listeners("after_kernel", views_only=True)
        watching = [each for each in self.active if not each.hides_update]
        self.call_watchers = [each for each in watching if each.wants_calls]
        self.wants_calls = bool(self.call_watchers)
        self.wants_kernels = bool(self.before_kernel or self.after_kernel)

    def _listeners(self, event: str, views_only: bool = False) -> Listeners:
        can_be_hidden = event in (*_CALL_EVENTS, *_KERNEL_EVENTS, "after_function")
        return tuple(
            (subscriber, getattr(handlers, event))
            for subscriber in self.active
            if not (can_be_hidden and subscriber.hides_update)
            for handlers in subscriber.handlers
            if getattr(handlers, event) is not None and (handlers.views or not views_only)
        )

    def send(self, listeners: Listeners, *args: Any) -> None:
        if self.is_paused is not None and self.is_paused():
            return
        for subscriber, handler in listeners:
            memo_owner[0] = subscriber
            try:
                handler(*args)
            except Exception as error:
                self.fail(subscriber, error)

    def fail(self, subscriber: Subscriber, error: Exception) -> None:
        if self.is_scripts_error is not None and self.is_scripts_error(error):
            return
        subscriber.failed = True
        self.rewire()
        subscriber.on_failure(error)

    def before_record(self, call: Call) -> None:
        self.send(self.before_call if call.selected else self.before_unselected, call)

    def after_record(self, call: Call) -> None:
        if not call.selected:
            self.send(self.after_unselected, call)
        elif call.kind == "module" or call.outputs:
            for subscriber in self.call_watchers:
                subscriber.observed += 1
            self.send(self.after_call, call)

    def announce(self, listeners: Listeners, *args: Any) -> None:
        """Send a backward or update event. A task that watches no calls counts it as observed."""
        for subscriber, _ in listeners:
            subscriber.observed += not subscriber.watches_calls
        self.send(listeners, *args)

    def announce_update(self, update: Update) -> None:
        """A task that sets `hidden` gets none of the update's calls. The others still do."""
        for listener in self.before_update:
            update.hidden = False
            self.announce((listener,), update)
            listener[0].hides_update |= update.hideable and update.hidden
        if any(each.hides_update for each in self.active):
            self.rewire()

    def stop_hiding(self) -> None:
        if any(each.hides_update for each in self.subscribers):
            for subscriber in self.subscribers:
                subscriber.hides_update = False
            self.rewire()

    def end_step(self, step: int, was_begun: bool) -> None:
        for subscriber in self.active:
            if was_begun and step > subscriber.last_observed_step:
                subscriber.observed_steps += 1
                subscriber.last_observed_step = step
        self.send(self.step_end, step)
