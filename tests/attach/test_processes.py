"""Every process that does the script's work is observed, or the report says that it was not."""

import os
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from probe_runner.cli import main
from support import latest, probed, write_script


def test_forked_processes_and_one_without_modules_are_all_reported():
    write_script("""
        import multiprocessing, os, torch
        model = torch.nn.Linear(4, 4)
        worker = multiprocessing.Process(target=lambda: model(torch.ones(4)))
        worker.start(), worker.join()
        list(torch.utils.data.DataLoader([torch.ones(1)], num_workers=1))
        if os.fork() == 0:
            try:
                (model(torch.ones(4)) - 9).log().sum().backward()
            finally:
                os._exit(0)
        os.wait()
        (torch.ones(4, requires_grad=True) - 2).sqrt().sum().backward()
    """)
    assert main(["--", "train.py"]) == 1
    run = latest("overflow_check")
    assert {(each.op, each.line) for each in run.findings} == {("log", 8), ("sqrt", 12)}
    assert sorted(each.state.status for each in run.all_processes) == ["finished", *["stopped"] * 2]


@pytest.mark.usefixtures("warm")
def test_a_process_forked_during_training_goes_on_from_its_parents_step():
    write_script("""
        import os, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(7):
            if step == 3 and os.fork():
                os.wait()
                break
            (model(torch.ones(2)) + (-9 if step == 5 else 9)).log().sum().backward()
            optimizer.step()
    """)
    assert main(["task=guard", "--", "train.py"]) == 1
    assert latest("guard").findings[0].step == 5


def test_the_python_api_notes_a_fork_unless_it_only_loads_data():
    def load():
        list(torch.utils.data.DataLoader([torch.ones(1)], num_workers=1))
        subprocess.run(["true"], preexec_fn=os.getpid)
        torch.nn.Linear(2, 2)(torch.ones(2))

    def fork():
        load()
        os.waitpid(os.fork() or os._exit(0), 0)

    assert probed("overflow_check", load).notes == []
    assert "forked process was not observed" in probed("overflow_check", fork).notes[0]


def test_a_sudden_death_keeps_the_right_count_of_steps():
    write_script("""
        import os, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(7):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        os._exit(0)
    """)
    assert main(["--", "train.py"]) == 3
    run = latest("overflow_check")
    assert "covers 7 steps" in run.notes[0] and "7 steps" in run.report["summary"]
    assert run.processes[0].state.observed >= 7 * 5


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("task", ["overflow_check", "guard"])
def test_a_finding_that_cannot_be_stored_is_printed(task, capfd):
    write_script("""
        import resource, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(7):
            if step == 6:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
            (model(torch.ones(2)) + (-9 if step == 6 else 9)).log().sum().backward()
            optimizer.step()
    """)
    assert main([f"task={task}", "--", "train.py"]) == 3
    assert "train.py:7, in step 6: log made NaN" in capfd.readouterr().err
    assert latest(task).processes[0].state.steps >= 6


@pytest.mark.usefixtures("warm")
def test_a_finding_is_kept_if_the_process_is_killed_as_it_stops():
    write_script("""
        import os, signal, torch
        try:
            (torch.nn.Linear(4, 4)(torch.ones(4)) - 9).log().sum().backward()
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert main(["--", "train.py"]) == 1
    assert latest("overflow_check").findings[0].op == "log"


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("task", ["overflow_check", "guard"])
def test_under_pytest_a_stop_fails_only_its_own_test(task, capfd):
    write_script(
        """
        import pytest, torch
        def output(): return torch.nn.Linear(4, 4)(torch.ones(4))
        @pytest.fixture
        def cleaned_up():
            yield
            output()
        def test_a(): output().sum().backward()
        def test_b(cleaned_up): (output() - 9).log().sum().backward()
        def test_c(): output().sum().backward()
        def test_d(): test_b(None)
        def test_e(): assert torch.ones(2).sum() == 2
        """,
        "test_model.py",
    )
    assert (
        main([f"task={task}", "--", "env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "pytest", "-q"]) == 1
    )
    assert "2 failed, 3 passed in" in capfd.readouterr().out
    found = sorted((each.op, each.details["test"]) for each in latest(task).findings)
    assert found == [("log", "test_model.py::test_b"), ("log", "test_model.py::test_d")]


@pytest.mark.usefixtures("warm")
def test_so_does_it_under_unittest(capfd):
    write_script("""
        import torch, unittest
        def fit(shift): (torch.nn.Linear(4, 4)(torch.ones(4)) + shift).log().sum().backward()
        class Model(unittest.TestCase):
            def test_a(self): fit(-9)
            def test_b(self): fit(9)
        unittest.main()
    """)
    assert main(["--", "train.py"]) == 1
    assert "FAILED (failures=1)" in capfd.readouterr().err
    assert latest("overflow_check").findings[0].details["test"] == "__main__.Model.test_a"


def environment_with_only_torch():
    venv.create("other", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": os.path.abspath("other")}))
    needed = map(Requirement, metadata.requires("torch"))
    names = [each.name for each in needed if not each.marker or each.marker.evaluate()]
    for name in ("torch", "mpmath", "markupsafe", *names):
        installed = metadata.distribution(name)
        for top in {file.parts[0] for file in installed.files} - {"..", *os.listdir(packages)}:
            if not top.endswith(".pth"):
                (packages / top).symlink_to(installed.locate_file(top))
    return "other/bin/python"


@pytest.mark.usefixtures("cold")
def test_another_environment_borrows_the_probe_and_gains_nothing_else():
    write_script("""
        import importlib.util, torch
        assert importlib.util.find_spec("transformers") is None
        (torch.nn.Linear(4, 4)(torch.ones(4)) - 9).log().sum().backward()
    """)
    python = environment_with_only_torch()
    assert main(["--", python, "train.py"]) == 1
    assert latest("overflow_check").findings[0].line == 3
    # As if it were another version of Python. The stand-in for torch makes this quick.
    write_script("", "torch.py")
    assert main(["--", "env", "PYTHON_PROBE_HOME=cpython-27", python, "-c", "import torch"]) == 3
    assert "Install probe-runner for that Python" in latest("overflow_check").report["error"]
