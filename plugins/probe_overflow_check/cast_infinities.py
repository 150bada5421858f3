"""Follows an infinity through a cast to integers, to see whether a later kernel drops it.

T5's position buckets take `log(0).long()`, and `torch.where` then picks another value there. In
int32 and int64 such a cast leaves a number at the end of the range, which can be recognised.
"""

import torch

from probe_overflow_check.lineage import Result
from probe_overflow_check.operands import badness
from probe_overflow_check.trails import Birth, Labels
from probe_runner.observing import Call, Session, readable


class CastInfinities:
    def __init__(self, session: Session, labels: Labels) -> None:
        self._session = session
        self._labels = labels
        self._step = -1
        self._births: dict[Result, list[Birth]] = {}

    def follow(self, call: Call, values: torch.Tensor, result: Result) -> None:
        """Call it with each integer output of a kernel."""
        is_wide = values.dtype in (torch.int32, torch.int64)
        if not (is_wide and values.numel()) or call.info.role in ("factory", "allocate"):
            return
        if call.step != self._step:
            self._step = call.step
            self._births.clear()
        births = [birth for each in result.parents for birth in self._births.get(each, ())]
        births = [each for each in births or self._cast_births(call) if each.absorbed_by is None]
        if not births:
            return
        largest = max(map(abs, self._session.readings.extremes(values)))
        if largest > torch.iinfo(values.dtype).max / 2:
            self._births[result] = list(dict.fromkeys(births))
        else:
            for birth in births:
                birth.absorb(call)

    def _cast_births(self, call: Call) -> list[Birth]:
        source = readable(call.args[0]) if call.op == "_to_copy" else None
        trails = [] if source is None else self._labels.get(source)
        is_bad = source is not None and trails and badness(self._session, source)
        return [trail.birth for trail in trails] if is_bad else []
