"""Workers or ranks that each go through the whole data.

Ranks are compared in `analyze.py`, since only the analysis sees them all.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from probe_runner.observing import Call, tensors_in, weights_of
from probe_runner.plugin import counted
from probe_train_check.facts.batches import Epoch, digest, row_digests
from probe_train_check.rule import OCCURRENCES, Rule, own_line
from probe_train_check.verdicts import INPUTS_COLUMNS, INPUTS_TABLE

# The fault is in every batch, so the start of an epoch shows it.
MAX_BATCHES = 64
MAX_RANK_CALLS = 8
MIN_ROWS = 16

_SHARDING = "In the dataset's __iter__, use get_worker_info() to give each worker its own share."


@dataclass
class _Seen:
    batches: list[int | None] = field(default_factory=list)
    rows: list[list[int]] = field(default_factory=list)


class RepeatedBatches(Rule):
    kind = "repeated_batches"
    purpose = "DataLoader workers, and data-parallel ranks, each get data of their own."
    reason = "No DataLoader had several workers, and no model ran on several ranks."

    def start(self) -> None:
        self._inputs = self.session.table(INPUTS_TABLE, INPUTS_COLUMNS)
        self._rank_calls = 0
        self._wrapper: DistributedDataParallel | None = None
        self._epochs: Counter[object] = Counter()
        self.loop.follow(DistributedDataParallel, "forward", before=self._wrapper_called)

    def _wrapper_called(self, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        if self.session.watching and wrapper.training and self._rank_calls < MAX_RANK_CALLS:
            self._store_inputs(dist.get_process_group_ranks(wrapper.process_group), (args, kwargs))

    def model_ran(self, call: Call) -> None:
        """Under FSDP2, a mesh of one dimension is data-parallel. A larger one may share inputs."""
        model = call.func
        is_sharded = any(base.__name__ == "FSDPModule" for base in type(model).__mro__)
        if is_sharded and model.training and self._rank_calls < MAX_RANK_CALLS:
            held = [x for each in self.session.optimizers() for x in weights_of(each)]
            mesh = getattr(held[0], "device_mesh", None) if held else None
            if mesh is not None and mesh.ndim == 1:
                self._store_inputs(mesh.mesh.tolist(), (call.args, call.kwargs))

    def _store_inputs(self, ranks: list[int], inputs: Any) -> None:
        self._rank_calls += 1
        if len(ranks) > 1 and (found := digest(tensors_in(inputs))) is not None:
            self.checked = "The first inputs of the watched ranks differ."
            place = own_line(self.session.site())
            self._inputs.append((str(ranks), self.session.step, f"{found:x}", *place))

    def batch_drawn(self, epoch: Epoch, batch: Any) -> None:
        workers = epoch.loader.num_workers
        self._epochs[epoch.site] += epoch.batches == 1
        is_early = epoch.batches <= MAX_BATCHES and self._epochs[epoch.site] <= OCCURRENCES
        if workers < 2 or not is_early or self.has_failed_at(epoch.site):
            return
        self.checked = f"The first batches of {workers} workers differ."
        seen = epoch.memos.setdefault(self, _Seen())
        seen.batches.append(digest(batch))
        if isinstance(epoch.loader.dataset, IterableDataset):
            seen.rows.append(_rows(batch))
        if epoch.batches % workers == 0:  # The workers take turns, and each has had one more.
            if len(set(seen.batches[-workers:])) == 1:
                self._check_batches(epoch, seen.batches)
            else:
                self._check_rows(epoch, seen.rows)

    def _check_batches(self, epoch: Epoch, batches: list[int | None]) -> None:
        workers = epoch.loader.num_workers
        rounds = [batches[at : at + workers] for at in range(0, len(batches), workers)]
        repeats = len(rounds) * (workers - 1)
        all_alike = all(len(set(each)) == 1 for each in rounds)
        # Data that never varies, such as a benchmark's, repeats with one worker too.
        if not all_alike or repeats < OCCURRENCES or len(set(batches)) < max(2, len(rounds)):
            return
        self.fail(
            "high",
            epoch.site,
            f"All {workers} workers of the DataLoader yield the same data: its first "
            f"{counted(len(batches), 'batch')} hold only {len(set(batches))} different ones.",
            f"{_SHARDING} If it draws random data, seed each worker differently.",
        )

    def _check_rows(self, epoch: Epoch, batches: list[list[int]]) -> None:
        """Workers may each shuffle the same rows in a way of their own."""
        workers = epoch.loader.num_workers
        first, second = ([x for rows in batches[at::workers] for x in rows] for at in (0, 1))
        shared = set(first) & set(second)
        # Rows that repeat by nature, or are drawn with replacement, repeat within a worker too.
        are_unique = len(set(first)) == len(first) and len(set(second)) == len(second)
        if are_unique and len(shared) >= max(MIN_ROWS, len(first) / 2):
            self.fail(
                "high",
                epoch.site,
                f"The {workers} workers of the DataLoader yield the same rows: {len(shared):,} of "
                f"the first {len(first):,} of one worker also came from the next.",
                _SHARDING,
            )


def _rows(batch: Any) -> list[int]:
    columns = [row_digests(each) for each in tensors_in(batch)]
    return [hash(row) for row in zip(*filter(None, columns), strict=False)]
