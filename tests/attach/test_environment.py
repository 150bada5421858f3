"""The environment that a command is given."""

import json
from pathlib import Path

import pytest

from probe_runner.cli import main
from support import write_script


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, str(256 << 20)),
        ({"MALLOC_TRIM_THRESHOLD_": "4096"}, "4096"),
        ({"GLIBC_TUNABLES": "glibc.malloc.top_pad=0"}, None),
    ],
)
def test_the_allocator_is_tuned_unless_the_user_has_tuned_it(own, expected, monkeypatch):
    write_script("""
        import json, os, pathlib
        pathlib.Path("seen.json").write_text(json.dumps(os.environ.get("MALLOC_TRIM_THRESHOLD_")))
    """)
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    main(["--", "train.py"])
    assert json.loads(Path("seen.json").read_text()) == expected
