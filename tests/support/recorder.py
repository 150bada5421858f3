"""A toy task that writes down the calls it sees, to test the core without any real task."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pluggy

from probe_runner.config.schema import build
from probe_runner.config.settings import Settings
from probe_runner.errors import StopRun
from probe_runner.job.hooks import GROUP, Hooks, Plugin
from probe_runner.job.lifecycle import Job
from probe_runner.job.observation import Observation
from probe_runner.plugin import Task, hookimpl


@dataclass
class NoOptions:
    pass


class Recorder:
    def __init__(self):
        self.calls = []
        self.updates = []

    @hookimpl
    @contextlib.contextmanager
    def probe_observe(self, session):
        session.subscribe(after_call=self.after_call, before_update=self.updates.append)
        yield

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
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(Hooks)
    manager.register(recorder)
    job = Job(Plugin(Task("recorder", NoOptions), manager.hook), build(Settings, settings), None)
    observation = Observation(job, Path.cwd(), lambda *_: StopRun(0))
    observation.start(existing_objects=True)
    try:
        work()
    finally:
        observation.close(None)
    assert observation.state.status == "finished", observation.state.error
    recorder.state = observation.state
    return recorder
