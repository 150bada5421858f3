"""Tables as Arrow IPC streams, which stay readable up to the last batch when a job is killed."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from probe_runner.store.files import damaged

BATCH_ROWS = 8192

COLUMN_TYPES = {
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "str": pa.string(),
    "bytes": pa.large_binary(),
    "ints": pa.list_(pa.int64()),
    "floats": pa.list_(pa.float64()),
}


class TableWriter:
    """Appends rows to one table. They reach the disk at each step's end, and when many wait."""

    def __init__(
        self,
        name: str,
        columns: Mapping[str, str],
        folder: Callable[[], Path],
        on_long_step: Callable[[], None] = lambda: None,
    ) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise ValueError(f"table name {name!r} must be lower-case letters, digits and _")
        self.name = name
        self._schema = pa.schema({column: COLUMN_TYPES[kind] for column, kind in columns.items()})
        self._folder = folder
        self._on_long_step = on_long_step
        self.row_bytes = 0
        self._rows: list[Sequence[Any]] = []
        self._size = self._sealed_size = 0
        self._digest = xxhash.xxh3_64()

    def append(self, row: Sequence[Any] | Mapping[str, Any]) -> None:
        """Add one row: a value or None for each column, in their order or by their names."""
        # Most rows are tuples, and testing for one is much quicker than testing for a Mapping.
        if not isinstance(row, tuple) and isinstance(row, Mapping):
            row = [row[column] for column in self._schema.names]
        self._rows.append(row)
        if len(self._rows) >= BATCH_ROWS:
            self.flush()
            self._on_long_step()

    def is_behind(self) -> bool:
        return bool(self._rows) or self._size != self._sealed_size

    def flush(self) -> None:
        rows, self._rows = self._rows, []
        pieces = [] if self._size else [self._schema.serialize()]
        if rows:
            columns = zip(zip(*rows, strict=True), self._schema.types, strict=True)
            arrays = [_array(values, kind) for values, kind in columns]
            pieces.append(pa.record_batch(arrays, schema=self._schema).serialize())
            self.row_bytes += pieces[-1].size
        for piece in pieces:
            # Opened for each write, so that a forked process inherits no half-written buffer.
            with table_path(self._folder(), self.name).open("ab") as file:
                file.write(piece)
            self._digest.update(piece)
            self._size += piece.size

    def seal(self) -> dict[str, Any]:
        """The size and checksum so far.

        A reader ignores bytes beyond the size, which a killed job may leave, and takes a shorter
        file or another checksum for damage.
        """
        self._sealed_size = self._size
        return {"bytes": self._size, "xxh3": self._digest.hexdigest()}


def _array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:  # A file name that is not UTF-8.
        texts = [text and text.encode(errors="backslashreplace") for text in values]
        return pa.array(texts, kind)


def table_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.arrow"


def read_batches(path: Path, seal: Mapping[str, Any]) -> Iterator[pa.RecordBatch]:
    """Yield the sealed part of a table, starting with an empty batch that carries the schema."""
    try:
        verify(path, seal)
        with pa.OSFile(str(path)) as file:
            reader = pa.ipc.open_stream(file.get_stream(0, seal["bytes"]))
            yield pa.RecordBatch.from_pylist([], schema=reader.schema)
            yield from reader
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, str(error)) from None


def verify(path: Path, seal: Mapping[str, Any]) -> None:
    digest, left = xxhash.xxh3_64(), seal["bytes"]
    try:
        with path.open("rb") as file:
            while left and (block := file.read(min(left, 1 << 20))):
                digest.update(block)
                left -= len(block)
    except OSError as error:
        raise damaged(path, str(error.strerror)) from None
    if left:
        raise damaged(path, f"truncated: the last {left} of {seal['bytes']} bytes are missing")
    if digest.hexdigest() != seal["xxh3"]:
        raise damaged(path, "its checksum does not match")
