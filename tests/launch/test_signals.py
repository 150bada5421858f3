import signal

import pytest

from probe_runner.launch.signals import Signals


@pytest.mark.parametrize(("chosen", "name"), [(None, "SIGUSR2"), ("USR1", "SIGUSR1")])
def test_submitits_signal_ends_the_job_and_then_reaches_its_handler(chosen, name, monkeypatch):
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    if chosen:
        monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", chosen)
    number, requeued = signal.Signals[name], []
    before = signal.signal(number, lambda *_: requeued.append(True))
    try:
        with Signals() as signals:
            signal.raise_signal(number)
            assert (signals.received, requeued) == ([number], [])
    finally:
        signal.signal(number, before)
    assert requeued == [True]
