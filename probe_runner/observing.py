"""What a plugin may import to watch a run and read its tensors. Importing it loads torch."""

from probe_runner.capture.events import (
    Call,
    FunctionCall,
    MasterCopy,
    Update,
    wait_for_copy,
    weights_of,
)
from probe_runner.capture.sites import Site
from probe_runner.job.session import Session
from probe_runner.replay.call import Rerun, Skip
from probe_runner.replay.isolation import Guard, isolated
from probe_runner.replay.kernels import begin_rerun
from probe_runner.replay.scratch import scratch_models
from probe_runner.taping.player import Outcome
from probe_runner.taping.tape import Tape
from probe_runner.taping.taping import Taping
from probe_runner.tensors import summarize
from probe_runner.tensors.access import readable, unobserved, write_count
from probe_runner.tensors.nested import leaves, map_leaves, tensors_in
from probe_runner.tensors.pieces import pieces, with_float64
from probe_runner.tensors.storage_map import StorageMap
from probe_runner.tensors.summarizing import begin_summary, finish_summaries
from probe_runner.tensors.summary import Summary

__all__ = [
    "Call",
    "FunctionCall",
    "Guard",
    "MasterCopy",
    "Outcome",
    "Rerun",
    "Session",
    "Site",
    "Skip",
    "StorageMap",
    "Summary",
    "Tape",
    "Taping",
    "Update",
    "begin_rerun",
    "begin_summary",
    "finish_summaries",
    "isolated",
    "leaves",
    "map_leaves",
    "pieces",
    "readable",
    "scratch_models",
    "summarize",
    "tensors_in",
    "unobserved",
    "wait_for_copy",
    "with_float64",
    "weights_of",
    "write_count",
]
