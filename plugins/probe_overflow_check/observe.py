"""Subscribes overflow_check's parts to their events.

Kernels are watched at every level. A coarser view would miss births inside a call, so the level
only decides what a finding is named after.
"""

import contextlib
from collections.abc import Iterator

from probe_overflow_check.births import Births
from probe_overflow_check.jumps import Jumps
from probe_overflow_check.lineage import Lineage
from probe_overflow_check.options import Options
from probe_overflow_check.origins import Origins
from probe_overflow_check.screen import KernelScreen
from probe_overflow_check.sinks import Sinks
from probe_overflow_check.trails import Labels
from probe_overflow_check.unseen import UnseenWrites
from probe_overflow_check.wider import WiderRun
from probe_runner.observing import Session


@contextlib.contextmanager
def observe(session: Session, options: Options) -> Iterator[None]:
    labels, lineage = Labels(), Lineage()
    origins = Origins(session, options, labels)
    wider = WiderRun(session, origins, options.repro_budget_mb)
    sinks = Sinks(session, labels, lineage, origins, wider)
    jumps = Jumps(session, options.jump_threshold)
    births = Births(session, options, labels, lineage, origins, wider)
    screen = KernelScreen(session, labels, lineage, births, origins, sinks, jumps, wider)
    unseen = UnseenWrites(session, lineage, births, origins, sinks)

    def step_end(step: int) -> None:
        sinks.step_end()
        wider.step_end()
        origins.settle(step)
        jumps.report()

    # These come first, so that the sinks find the labels that they put.
    session.subscribe(
        before_custom=unseen.before_custom,
        after_custom=unseen.after_custom,
        after_module=unseen.after_module,
        after_update=unseen.after_update,
    )
    session.subscribe(
        before_kernel=screen.before_kernel,
        after_kernel=screen.after_kernel,
        views=False,
        after_module=sinks.after_module,
        before_backward=sinks.before_backward,
        before_update=wider.before_update,
        after_update=sinks.after_update,
        step_end=step_end,
    )
    yield
    sinks.run_end(screen.running_with)
