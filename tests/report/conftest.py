from pathlib import Path

import pytest

from probe_runner.plugin import Finding, Settings, load_run
from probe_runner.store import files, folders
from probe_runner.store.writer import ProcessWriter

RECORDS = {"step": "int", "name": "str", "shape": "ints", "norm": "float", "sketch": "bytes"}


@pytest.fixture
def stored():
    """Store a run as a job would, with exactly the content that a test needs."""

    def store(findings=(), records=(), modules=None, world_size=1, options=None, **report):
        folder = folders.allocate(Path("outputs/some_task").absolute())
        job = {"task": "some_task", "settings": Settings(), "options": options or {}, "command": []}
        files.write_json(folder / files.JOB, {"format": 1, **job})
        files.write_json(folder / files.ENVIRONMENT, {"versions": {"torch": "2.13.0"}})
        writer = ProcessWriter(folder, lambda state: setattr(state, "world_size", world_size))
        table = writer.table("records", RECORDS)
        for record in records:
            table.append(record)
        writer.put_modules(modules or {})
        writer.flush()
        status = "findings" if findings else "clean"
        report = {"format": 1, "status": status, "findings": findings, "notes": [], **report}
        files.write_json(folder / files.REPORT, report)
        return load_run(folder)

    return store


@pytest.fixture
def origin():
    file = str(Path("train.py").absolute())
    details = {
        "source": "return squares.sqrt()",
        "excerpt": [[8, "    squares = (a - b) ** 2"], [9, "    return squares.sqrt()"]],
        "stack": [[file, 9, "forward"], [file, 30, "main"]],
        "operands": [
            {"slot": "input.0", "summary": "f32[4] in [0, 2]", "bad": False},
            {"slot": "output.0", "summary": "f32[4] with 1 Inf", "bad": True},
        ],
        "cause": "The slope of sqrt is infinite at zero.",
        "remedy": "Add a small epsilon.",
        "path": ["sqrt backward", "pow backward", "encoder.weight.grad"],
    }
    where = (0, 3, "backward", "Torch.sqrt.0.backward", "sqrt", "head.distance", file, 9)
    return Finding("critical", "origin", "Inf came from finite values.", *where, details)
