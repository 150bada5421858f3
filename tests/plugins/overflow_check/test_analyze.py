"""Joining the ranks' findings, those of runs stored without the newer details too."""

from types import SimpleNamespace

import pytest

from probe_overflow_check.analyze import analyze
from probe_overflow_check.options import Options
from probe_runner.plugin import Finding


def finding(severity, kind, rank, message="log made NaN.", line=7, **details):
    details = {"count": 1, **details}
    return Finding(
        severity, kind, message, rank, 2, "forward", None, "log", "", "a.py", line, details
    )


def received(rank):
    return finding("critical", "received", rank, line=9, sink="the loss", remedy="Probe all.")


def joined(*reported):
    return analyze(SimpleNamespace(reported=reported, processes=[]), Options()).findings


def test_one_site_on_two_ranks_is_one_origin_and_a_receiver_is_no_alarm():
    origins = [finding("critical", "origin", rank) for rank in (0, 2)]
    origin, receiver = joined(origins[0], received(1), origins[1])
    assert origin.details == {"count": 2, "ranks": [0, 2], "received_by": [1]}
    assert (receiver.kind, receiver.severity) == ("received", "info")


@pytest.mark.parametrize(
    ("details", "start"),
    [({"birth": "log made NaN"}, "log made NaN"), ({}, "log made a non-finite value")],
)
def test_a_value_that_was_only_sent_on_becomes_the_origin(details, start):
    message = "log made NaN, and it reached no loss, weight or output."
    sender = finding("medium", "absorbed", 0, message, sent=True, **details)
    origin = joined(sender, received(1))[0]
    assert (origin.severity, origin.kind, origin.rank) == ("critical", "origin", 0)
    assert origin.message.startswith(f"{start}, and it reached the loss on rank 1.")
