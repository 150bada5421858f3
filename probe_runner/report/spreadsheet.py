"""Writes CSV files in which a user's text cannot become a spreadsheet's formula."""

import numbers
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probe_runner.store import files

# pandas and pyarrow load at first use: every plugin imports this module, for `--help` too.
if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

_FORMULA = r"^(?:[\t\r\n]|\s*[=+\-@＝＋－＠])"
_NUMBER = r"^[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|inf)$"


def write_csv(
    path: str | os.PathLike[str], frames: "pd.DataFrame | Iterable[pd.DataFrame]"
) -> None:
    """Write one DataFrame, or several with the same columns, without the index.

    Text that a spreadsheet would evaluate gets a leading `'`. Missing values and NaN are empty.
    """
    import pandas as pd
    from pyarrow import csv

    columns = None
    with files.replacing(Path(path)) as draft, draft.open("wb") as file:
        for frame in [frames] if isinstance(frames, pd.DataFrame) else frames:
            options = csv.WriteOptions(include_header=columns is None)
            if columns is None:
                columns = list(frame.columns)
            elif list(frame.columns) != columns:
                frame = frame[columns]
            csv.write_csv(_table(frame), file, options)


def _table(frame: "pd.DataFrame") -> "pa.Table":
    import pyarrow as pa

    header = _without_formulas(_texts(map(str, frame.columns)))
    return pa.table([_column(values) for _, values in frame.items()], names=header.to_pylist())


def _column(values: "pd.Series") -> "pa.Array":
    import pyarrow as pa

    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, UnicodeEncodeError, OverflowError):  # Mixed types, or not UTF-8.
        return _without_formulas(_texts(values))
    kind = array.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return array
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return _without_formulas(array)
    if pa.types.is_list(kind) and pa.types.is_integer(kind.value_type):
        return _shapes(array)
    return _without_formulas(_texts(values.astype(object).where(values.notna(), None)))


def _shapes(array: "pa.Array") -> "pa.Array":
    import pyarrow as pa
    import pyarrow.compute as pc

    sizes = pc.binary_join(array.cast(pa.list_(pa.string())), ", ")
    return pc.binary_join_element_wise("[", sizes, "]", "")


def _texts(values: Iterable[Any]) -> "pa.Array":
    import pyarrow as pa

    return pa.array([_text(value) for value in values], pa.string())


def _text(value: Any) -> bytes | None:
    import pandas as pd

    if value is None or value is pd.NA or (isinstance(value, numbers.Real) and value != value):
        return None
    plain = value.tolist() if hasattr(value, "tolist") else value
    return str(plain).encode(errors="backslashreplace")


def _without_formulas(texts: "pa.Array") -> "pa.Array":
    import pyarrow as pa
    import pyarrow.compute as pc

    formula = pc.match_substring_regex(texts, _FORMULA)
    if not pc.any(formula).as_py():
        return texts
    formula = pc.and_not(formula, pc.match_substring_regex(texts, _NUMBER))
    quote, nothing = pa.scalar("'", texts.type), pa.scalar("", texts.type)
    return pc.if_else(formula, pc.binary_join_element_wise(quote, texts, nothing), texts)
