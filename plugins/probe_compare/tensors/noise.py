"""How far rounding-sized noise moved each recorded tensor."""

import numpy as np
import pandas as pd

from probe_compare.inputs.records import Columns
from probe_compare.tensors.measure import CHUNK, UNRELATED


def noise_of(plain: Columns, noisy: Columns | None) -> np.ndarray:
    """A relative error for each tensor of a step. Noise may also change which calls run."""
    noise = np.zeros(len(plain["step"]))
    if noisy is None:
        return noise
    keys = [pd.MultiIndex.from_arrays([each["name"], each["slot"]]) for each in (plain, noisy)]
    unique = np.flatnonzero(~keys[1].duplicated())
    found = keys[1][unique].get_indexer(keys[0])
    partner = unique[found]
    noise[(found < 0) | (plain["numel"] != noisy["numel"][partner])] = UNRELATED
    rows = np.flatnonzero((noise == 0) & (plain["hash"] != noisy["hash"][partner]))
    for chunk in np.array_split(rows, len(rows) // CHUNK + 1):
        a, b = (
            columns["sketch"][columns["sketch_row"][at]] * columns["norm"][at, None]
            for columns, at in ((plain, chunk), (noisy, partner[chunk]))
        )
        size = np.maximum(plain["norm"][chunk], noisy["norm"][partner[chunk]])
        noise[chunk] = np.linalg.norm(a - b, axis=1) / np.where(size > 0, size, 1)
    return noise
