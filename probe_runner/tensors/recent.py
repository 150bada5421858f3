"""The summaries of recent CPU tensors. Most inputs are an earlier output, or a view of one.

They are known by a hash of their values, which costs far less than a summary. An address and a
version counter would cost nothing, but miss writes through `.data`, NumPy and collectives.
"""

from collections.abc import Hashable

from probe_runner.tensors.summary import Summary

CAPACITY = 4096

_entries: dict[Hashable, tuple[Summary, int]] = {}

find = _entries.get


def keep(key: Hashable, summary: Summary, checksum: int = 0) -> None:
    """`checksum` covers all the values, for a key that covers only some."""
    if len(_entries) >= CAPACITY:
        _entries.clear()
    _entries[key] = summary, checksum


def reshaped(summary: Summary, shape: tuple[int, ...]) -> Summary:
    if summary.shape == shape:
        return summary
    return Summary._make(summary[:2] + (shape,) + summary[3:])  # Quicker than `_replace`.
