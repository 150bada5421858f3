"""Subscribes overflow_check's parts to their events.

Kernels are watched at every level. A coarser view would miss births inside a call, so the level
only decides what a finding is named after.
"""

import contextlib
from collections.abc import Iterator

from probe_overflow_check.births import Births
from probe_overflow_check.jumps import Jumps
from probe_overflow_check.options import Options
from probe_overflow_check.origins import Origins
from probe_overflow_check.screen import KernelScreen
from probe_overflow_check.sinks import Sinks
from probe_overflow_check.trails import Labels
from probe_runner.observing import Session


@contextlib.contextmanager
def observe(session: Session, options: Options) -> Iterator[None]:
    labels = Labels()
    origins = Origins(session, options, labels)
    sinks = Sinks(session, labels, origins)
    jumps = Jumps(session, options.jump_threshold)
    births = Births(session, options, labels, origins)
    screen = KernelScreen(session, labels, births, origins, sinks, jumps)

    def step_end(step: int) -> None:
        sinks.step_end()
        origins.settle(step)
        jumps.report()

    session.subscribe(
        before_kernel=screen.before_kernel,
        after_kernel=screen.after_kernel,
        views=False,
        after_module=sinks.after_module,
        before_backward=sinks.before_backward,
        after_update=sinks.after_update,
        step_end=step_end,
    )
    yield
    sinks.run_end(screen.running_with)
