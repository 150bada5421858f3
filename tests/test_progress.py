import os
import select

from probe_runner import progress


def test_a_long_wait_is_named_on_a_terminal_and_a_short_one_is_not(monkeypatch):
    screen, terminal = os.openpty()
    monkeypatch.setattr(progress, "_STDERR", terminal)
    with progress.waiting("quick"):
        pass
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    with progress.waiting("slow"):
        assert select.select([screen], [], [], 60)[0]
        assert os.read(screen, 99).startswith(b"\r\x1b[Kprobe-runner: slow (")
    assert os.read(screen, 999).endswith(b"\r\x1b[K")


def test_nothing_is_shown_in_a_log(monkeypatch, capfd):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    with progress.waiting("slow"):
        select.select([], [], [], 0.05)
    assert capfd.readouterr() == ("", "")
