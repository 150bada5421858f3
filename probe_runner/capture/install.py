"""Switches on the sources of events that the tasks' handlers need."""

import bdb
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data._utils import worker

from probe_runner.capture.accelerator import install_accelerator_rules
from probe_runner.capture.module_owners import live_instances
from probe_runner.capture.patches import wrap
from probe_runner.capture.sources.backward import BackwardSource
from probe_runner.capture.sources.calls import CallRunner
from probe_runner.capture.sources.compiled import install_compile_policy
from probe_runner.capture.sources.custom_code import CustomCodeSource
from probe_runner.capture.sources.functions import ApiSource
from probe_runner.capture.sources.kernels import KernelSource
from probe_runner.capture.sources.modules import ModuleSource
from probe_runner.capture.sources.optimizers import OptimizerSource
from probe_runner.capture.sources.triton_launches import TritonSource
from probe_runner.capture.swapping import allow_swaps
from probe_runner.capture.tracker import Tracker
from probe_runner.capture.user_files import is_own_file, is_user_file
from probe_runner.capture.warning_sites import install_warning_sites


def install_capture(tracker: Tracker, undo: ExitStack, existing_objects: bool) -> None:
    """Closing `undo` removes everything again."""
    runner = CallRunner(tracker)
    earlier = live_instances(Module, Optimizer) if existing_objects else []
    tracker.paths.owners.install(undo)
    for each in earlier:
        if isinstance(each, Module):
            tracker.paths.owners.add(each)
    optimizers = OptimizerSource(tracker, [each for each in earlier if isinstance(each, Optimizer)])
    optimizers.install(undo)
    ModuleSource(tracker, runner, optimizers).install(undo)
    BackwardSource(tracker, runner.gradients).install(undo)
    _leave_loader_workers_alone(tracker, undo)
    _learn_rank_at_once(tracker, undo)
    allow_swaps(undo)
    install_warning_sites(undo)
    _hide_from_debugger(tracker, undo)
    install_accelerator_rules(tracker, undo)
    if watchers := [each for each in tracker.bus.subscribers if each.needs_modes]:
        tracker.filters_calls = tracker.selection.filters
        if not all(each.dormant for each in watchers):
            install_compile_policy(tracker, undo)
        _install_modes(tracker, runner, undo)
    if isinstance(tracker.settings.first_step, int):
        tracker.begin_at(tracker.settings.first_step)
    tracker.refresh()


def _install_modes(tracker: Tracker, runner: CallRunner, undo: ExitStack) -> None:
    api = ApiSource(tracker, runner)
    tracker.modes.function, tracker.modes.dispatch = api, KernelSource(tracker)
    wants_kernels = any(each.wants_kernels for each in tracker.bus.subscribers)
    if wants_kernels or tracker.kinds != ("module",):
        api.install_custom_functions(undo)
        TritonSource(tracker, runner).install(undo)
    if wants_kernels:
        CustomCodeSource(tracker, runner).install(undo)
    undo.callback(tracker.modes.switch, False, False)


def _learn_rank_at_once(tracker: Tracker, undo: ExitStack) -> None:
    def refreshing(original: Callable[..., None]) -> Callable[..., None]:
        def set_default_group(group: Any) -> None:
            original(group)
            if tracker.running and not tracker.thread.busy:
                tracker.guarded(tracker.refresh)

        return set_default_group

    if dist.is_available():
        wrap(undo, dist.distributed_c10d, "_update_default_pg", refreshing)


def _hide_from_debugger(tracker: Tracker, undo: ExitStack) -> None:
    """pdb's `step` passes over the probe's code. A breakpoint set inside it still works."""

    def skipping(original: Callable[..., bool]) -> Callable[..., bool]:
        def stop_here(debugger: bdb.Bdb, frame: FrameType) -> bool:
            is_ours = tracker.thread.busy or _works_for_probe(frame)
            return not is_ours and original(debugger, frame)

        return stop_here

    wrap(undo, bdb.Bdb, "stop_here", skipping)


def _works_for_probe(frame: FrameType) -> bool:
    """Whether the probe is nearer on the stack than the user's code or one of torch's layers."""
    for outer, _ in traceback.walk_stack(frame):
        file, module = outer.f_code.co_filename, outer.f_globals.get("__name__", "")
        if module == "weakref":  # It runs the probe's callbacks when a tensor dies.
            return True
        is_users = is_user_file(file) and file != "<string>"  # Dataclasses generate such code.
        if is_own_file(file) or is_users or module.startswith("torch.nn."):
            return is_own_file(file)
    return False


def _leave_loader_workers_alone(tracker: Tracker, undo: ExitStack) -> None:
    def abandoning(original: Callable[..., None]) -> Callable[..., None]:
        def worker_loop(*args: Any, **kwargs: Any) -> None:
            if tracker.running:  # A spawned worker starts a probe of its own as it imports torch.
                tracker.owner.abandon()
            original(*args, **kwargs)

        return worker_loop

    wrap(undo, worker, "_worker_loop", abandoning)
