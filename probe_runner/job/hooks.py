"""The plugin hooks, and finding the plugin that serves a task."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

import pluggy

from probe_runner.config.schema import defaults, suggestion
from probe_runner.config.settings import Settings
from probe_runner.errors import UsageError
from probe_runner.results.findings import Finding
from probe_runner.results.sections import Section

if TYPE_CHECKING:
    from probe_runner.job.session import Session
    from probe_runner.store.run import Run

GROUP = "probe_runner"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@dataclass(frozen=True)
class Subjob:
    """A run of the user's command under another task, kept in the folder `name`.

    `settings` replace common keys of the job that asks for it. If a subjob that is `required`
    fails, that job fails too.
    """

    name: str
    task: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    required: bool = True


@dataclass(frozen=True)
class Task:
    """How a plugin introduces itself.

    `options` is a flat dataclass whose fields become the `task.*` keys; its `__post_init__` may
    raise UsageError. `check` runs once before the job starts, for what needs the common keys or
    the disk, and may still change the options. With `scope_lists`, the task reads `scope` itself
    unless it holds exactly two names. `members` names the tasks that run inside this one, each
    with the `steps` that it watches by default. With `members_sleep`, they watch only the steps
    that this task replays.

    `demo` is the module that runs when no script is named: it has a planted fault, which
    `--healthy` leaves out. It may be a function of the options, which may raise UsageError.
    `subjobs` is for a task that watches no script itself: given the subjobs that have run, by name,
    it lists those that it wants. It is asked again after each one, until it names no new one.
    """

    name: str
    options: type
    summary: str = ""
    needs_entrypoint: bool = True
    check: Callable[[Any, Settings], None] | None = None
    scope_lists: bool = False
    members: Callable[[Any, Settings], Mapping[str, list[Any]]] | None = None
    members_sleep: bool = False
    demo: str | Callable[[Any], str] = "probe_runner.demo"
    subjobs: Callable[[Any, Settings, Mapping[str, "Run"]], Sequence[Subjob]] | None = None


@dataclass
class Analysis:
    """What a task makes of a run.

    `findings` go cause first. `notes` say what was not observed or was cut. `summary` is one
    sentence on what was checked. `failure` says why nothing could be concluded (exit code 3).
    """

    findings: list[Finding] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    summary: str = ""
    failure: str | None = None


class Hooks:
    @hookspec(firstresult=True)
    def probe_task(self) -> Task | None:
        """Describe the task. Import no torch here: it would slow down `--help` and refusals."""

    @hookspec(firstresult=True)
    def probe_observe(
        self, session: "Session", options: Any
    ) -> AbstractContextManager[object] | None:
        """In the user's process: return a context that subscribes to events and writes tables."""

    @hookspec(firstresult=True)
    def probe_analyze(self, run: "Run", options: Any) -> Analysis | None:
        """Afterwards: turn the stored data into findings."""

    @hookspec(firstresult=True)
    def probe_combine(
        self, run: "Run", options: Any, members: Mapping[str, Analysis]
    ) -> Analysis | None:
        """For a task with members, in place of `probe_analyze`: join the members' analyses."""


@dataclass(frozen=True)
class Plugin:
    task: Task
    hooks: pluggy.HookRelay


def task_names() -> list[str]:
    return sorted(_entry_points())


@cache
def load_plugin(name: str) -> Plugin:
    """Import one task's plugin and no other, so that a broken one cannot take the rest down."""
    points = _entry_points()
    if name not in points:
        raise UsageError(f"task: {name!r} is not installed. {suggestion(name, sorted(points))}")
    try:
        return _register(points[name])
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"The plugin for task {name} ({points[name].value}) is broken: "
            f"{type(error).__name__}: {' '.join(str(error).split())}. Repair or uninstall it."
        ) from error


def _register(point: EntryPoint) -> Plugin:
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(Hooks)
    manager.register(point.load(), point.name)
    manager.check_pending()
    task = manager.hook.probe_task()
    if not isinstance(task, Task) or task.name != point.name:
        raise TypeError(f"probe_task must return a Task named {point.name!r}, as its entry point")
    defaults(task.options)  # Raises for a type that no config can hold.
    return Plugin(task, manager.hook)


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP)}
