"""A toy task that writes down the calls it sees, to test the core without any real task."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pluggy

from probe_runner.config.schema import build
from probe_runner.config.settings import Settings
from probe_runner.errors import StopRun
from probe_runner.job.hooks import GROUP, Hooks, Plugin
from probe_runner.job.observation import Observation
from probe_runner.job.planning import Job
from probe_runner.plugin import Task, hookimpl


@dataclass
class NoOptions:
    pass


class Recorder:
    def __init__(self):
        self.calls = []
        self.updates = []

    def subscribe(self, session):
        session.subscribe(after_call=self.after_call, before_update=self.updates.append)

    def after_call(self, call):
        fields = ("name", "op", "phase", "step", "module", "site")
        self.calls.append(
            SimpleNamespace(
                **{name: getattr(call, name) for name in fields},
                tensors={slot: t.detach().clone() for slot, t in call.inputs + call.outputs},
            )
        )

    def names(self, step=None, phase=None):
        return [c.name for c in self.calls if step in (None, c.step) and phase in (None, c.phase)]

    def __getitem__(self, name):
        return next(call for call in self.calls if call.name == name)


def record(work, **settings):
    recorder = Recorder()
    recorder.state = observed_by([recorder.subscribe], work, **settings)
    return recorder


def observed_by(subscribers, work, **settings):
    """Run `work` under toy tasks. Each is a function that subscribes its handlers to a session."""
    jobs = {f"toy{number}": toy_job(each, settings) for number, each in enumerate(subscribers)}
    job = jobs["toy0"] if len(jobs) == 1 else toy_job(lambda session: None, settings, jobs)
    for name in job.members:
        Path(name).mkdir(exist_ok=True)
    observation = Observation(job, Path.cwd(), lambda *_: StopRun(0))
    observation.start(existing_objects=True)
    try:
        work()
    finally:
        observation.close(None)
    for task in observation._tasks:
        assert task.writer.state.status == "finished", task.writer.state.error
    return observation.state


def toy_job(subscribe, settings, members=None):
    class Toy:
        @hookimpl
        def probe_observe(self, session):
            subscribe(session)

    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(Hooks)
    manager.register(Toy())
    plugin = Plugin(Task("toy", NoOptions), manager.hook)
    return Job(plugin, build(Settings, settings), None, members or {})
