"""How nodes join a run, and choose the one that reports."""

import os
from pathlib import Path

from probe_runner.store import folders, multinode


def join(index, size=2):
    parent = Path("outputs").absolute()
    return multinode.join(
        parent, "job", index, size, lambda: folders.allocate(parent), lambda _: None
    )


def test_a_requeued_job_does_not_join_an_earlier_attempt():
    assert [join(0).folder.name, join(0).folder.name, join(1).folder.name] == [
        "v001",
        "v002",
        "v002",
    ]
    assert join(None).folder.name == "v003"  # v002 is full.
    os.utime("outputs/v003/nodes/node0.json", (0, 0))
    assert join(1).folder.name == "v004"  # v003 has room, but no sign of life.


def test_one_node_reports_unless_it_dies():
    first, second = join(0), join(1)
    first.record({"status": "finished"})
    assert not first.claim_report()  # The second is still running.
    second.record({"status": "finished"})
    assert first.claim_report() and not second.claim_report()
    os.utime(first.folder / "nodes/node0.json", (0, 0))
    assert second.claim_report()
    second.publish(1)
    assert first.exit_code() == 1
