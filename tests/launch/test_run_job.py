"""One job's command: what passes through it, and how it may end."""

import fcntl
import json
import os
import resource
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from probe_runner import load_run
from probe_runner.cli import main
from probe_runner.launch import supervisor
from support import latest, write_script

# Most scripts here import no torch, to be quick. Their jobs exit 3, having observed nothing.
WITH_DAEMON = """
    import os, pathlib, subprocess, sys, time
    daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
    time.sleep(float(sys.argv[1]))
    pathlib.Path("pid").write_text(f"{os.getpid()} {daemon.pid}")
"""


def pids():
    return Path("pid").read_text().split() if Path("pid").exists() else []


def test_the_demo_says_what_it_is(capfd):
    assert main(["task=stopper", "demo=healthy", "steps=0"]) == 0
    assert "bundled demo" in capfd.readouterr().err
    assert "--healthy" in latest("stopper").command


def test_streams_pass_through_live_and_are_logged(start):
    write_script("import sys; print('name?'); print('hello', input(), file=sys.stderr)")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    job = start("task=stopper", "--", "train.py", text=True, **pipes)
    assert job.stdout.readline() == "name?\n"
    out, err = job.communicate("world\n")
    assert "hello world" in err and "hello world" not in out
    assert (latest("stopper").path / "entrypoint.log").read_text() == "name?\nhello world\n"


def test_the_script_sees_its_window_resized_and_its_streams_stay_in_order(start, eventually):
    write_script("""
        import os, pathlib, time
        for number in range(200):
            os.write(1 + number % 2, b"%d " % number)
        pathlib.Path("pid").write_text(str(os.getpid()))
        while os.get_terminal_size(2).columns != 77:
            time.sleep(0.05)
    """)
    screen, terminal = os.openpty()
    job = start("task=stopper", "--", "train.py", stdout=terminal, stderr=terminal)
    eventually(pids)
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 20, 77, 0, 0))
    assert job.wait(120) == 3
    log = (latest("stopper").path / "entrypoint.log").read_text()
    assert log.split() == list(map(str, range(200)))


def test_on_a_terminal_the_script_keeps_it_and_gets_one_ctrl_c(eventually):
    write_script("""
        import os, pathlib, signal, sys, time
        signal.signal(signal.SIGINT, lambda *_: print("caught"))
        print(sys.stdout.isatty(), input())
        pathlib.Path("pid").write_text(str(os.getpid()))
        signal.pause()
        time.sleep(1)
    """)
    keyboard, terminal = os.openpty()
    attach = (
        "import os, sys; os.open(os.ttyname(0), os.O_RDWR); os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-m", "probe_runner", "task=stopper", "--", "train.py"]
    job = subprocess.Popen(
        [sys.executable, "-c", attach, *command],
        stdin=terminal,
        stdout=terminal,
        start_new_session=True,
    )
    os.write(keyboard, b"typed\n")
    eventually(pids)
    os.write(keyboard, b"\x03")
    assert job.wait(120) == 3
    run = latest("stopper")
    assert (run.path / "entrypoint.log").read_text() == "True typed\ncaught\n"
    assert run.status == "interrupted"


@pytest.mark.parametrize(
    ("code", "said"),
    [("raise ValueError('own')", "code 1"), ("import os; os.kill(os.getpid(), 9)", "SIGKILL")],
)
def test_a_failed_script_gets_a_report_that_can_be_made_again(code, said):
    assert main(["task=stopper", "--", "python", "-c", code]) == 3
    run = latest("stopper")
    assert run.status == "failed" and said in run.report["error"]
    (run.path / "report.json").write_text('{"trunc')
    assert main(["--report", str(run.path)]) == 3
    assert latest("stopper").report == run.report


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_flushes_the_data_and_reports(name, running):
    write_script(f"""
        import os, pathlib, signal, time, torch
        torch.nn.Linear(2, 2)(torch.ones(2))
        pathlib.Path("pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.{name})
        if signal.{name} == signal.SIGINT and os.getpgrp() != os.getpid():
            os.kill(os.getpid(), signal.SIGINT)  # A terminal would send it to both.
        time.sleep(300)
    """)
    assert main(["task=tensor_check", "level=L0", "--", "train.py"]) == 3
    run = latest("tensor_check")
    assert run.status == "interrupted" and len(run.records)
    assert [process.state.status for process in run.processes] == ["interrupted"]
    assert not running(*pids())


@pytest.mark.parametrize(
    ("name", "to_all"), [("SIGUSR1", False), ("SIGUSR2", False), ("SIGUSR1", True)]
)
def test_a_schedulers_warning_reaches_the_script_once_and_ends_nothing(name, to_all, capfd):
    write_script(f"""
        import psutil, signal, time
        signal.signal(signal.{name}, lambda *_: print("checkpoint"))
        parent = psutil.Process().parent()
        time.sleep({2 * to_all})
        born = psutil.Process().create_time()
        ours = [each for each in parent.children() if each.create_time() >= born]
        for process in [parent, *(ours if {to_all} else [])]:
            process.send_signal(signal.{name})
        time.sleep(2)
    """)
    main(["task=stopper", "--", "train.py"])
    assert capfd.readouterr().out.count("checkpoint") == 1
    assert "Nothing was observed" in latest("stopper").report["error"]


def test_a_schedulers_warning_passes_torchrun_and_reaches_each_rank(start, eventually):
    write_script("""
        import os, pathlib, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        pathlib.Path(f"ready{os.environ['RANK']}").touch()
        signal.sigwait([signal.SIGUSR1])
        print("checkpoint")
    """)
    job = start("task=stopper", "nproc=2", "--", "train.py")
    eventually(lambda: len(list(Path().glob("ready*"))) == 2)
    job.send_signal(signal.SIGUSR1)
    job.wait(120)
    assert (latest("stopper").path / "entrypoint.log").read_text().count("checkpoint") == 2


def test_without_a_terminal_sigint_is_passed_on(start, eventually):
    write_script(WITH_DAEMON + "    time.sleep(300)")
    job = start("task=stopper", "--", "train.py", "0")
    eventually(pids)
    job.send_signal(signal.SIGINT)
    assert job.wait(120) == 3
    run = latest("stopper")
    assert run.status == "interrupted"
    assert "KeyboardInterrupt" in (run.path / "entrypoint.log").read_text()


def test_a_task_without_entrypoint_can_be_interrupted(start, eventually):
    job = start("task=offline", "task.act=wait")
    eventually(Path("waiting").exists)
    job.send_signal(signal.SIGINT)
    assert job.wait(120) == 3
    assert latest("offline").status == "interrupted"


def test_a_script_that_ignores_the_signal_is_killed(monkeypatch):
    monkeypatch.setattr(supervisor, "SIGNAL_SECONDS", 0.5)
    write_script("""
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(300)
    """)
    assert main(["task=stopper", "--", "train.py"]) == 3
    assert any("was killed" in note for note in latest("stopper").notes)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_a_daemon_does_not_outlive_the_job(running):
    write_script(WITH_DAEMON)
    main(["task=stopper", "--", "train.py", "0"])
    assert pids() and not any(map(running, pids()))
    assert any("left 1 process" in note for note in latest("stopper").notes)


def test_a_killed_parent_leaves_no_orphan_and_a_folder_to_report_on(start, eventually, running):
    write_script(WITH_DAEMON + "    time.sleep(300)")
    job = start("task=stopper", "--", "train.py", "0")
    eventually(pids)
    job.kill()
    eventually(lambda: not any(map(running, pids())))
    folder = Path("outputs/stopper/v001")
    assert load_run(folder).status == "interrupted"
    assert main(["--report", str(folder)]) == 3
    assert json.loads((folder / "report.json").read_text())["status"] == "interrupted"
    assert (folder / "report.html").exists()


def test_nproc_and_a_stop_end_a_rank_that_hangs(monkeypatch, running):
    monkeypatch.setattr(supervisor, "STOP_SECONDS", 1)
    write_script("""
        import os, sys, time
        assert sys.argv[1:] == ["--n", "--", "-m"], sys.argv
        with open("pid", "a") as file:
            print(os.getpid(), file=file)
        while os.environ["RANK"] == "1":
            time.sleep(1)
        import torch
        model = torch.nn.Linear(2, 2)
        for step in range(3):
            model(torch.ones(2))
    """)
    assert main(["task=stopper", "task.at=0", "nproc=2", "--", "train.py", "--n", "--", "-m"]) == 1
    run = latest("stopper")
    assert any("no progress" in note for note in run.notes)
    assert len(pids()) == 2 and not any(map(running, pids()))


def test_a_full_disk_is_named_and_loses_nothing(start):
    def limited_to(size):
        job = start(
            "task=offline",
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        )
        return job.communicate()[1], job.returncode

    assert main(["task=offline"]) == 0
    message, code = limited_to(10)
    assert code == 2 and "Cannot write to" in message
    assert sorted(os.listdir("outputs/offline")) == ["latest", "v001"]
    message, code = limited_to(2000)
    assert code == 3 and "--report" in message and "Traceback" not in message
    assert load_run("outputs/offline/v001").status == "clean"
    assert main(["--report", "outputs/offline/v002"]) == 0


def test_a_disk_that_fills_up_during_the_run_spares_the_script_and_the_earlier_steps(capfd):
    write_script("""
        import resource, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for step in range(100):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        print("trained")
    """)
    assert main(["task=grad_probe", "--", "train.py"]) == 3
    run = latest("grad_probe")
    assert "trained" in capfd.readouterr().out and "cannot write to" in run.report["error"]
    assert 1 < run.records["step"].nunique() < 100
