"""Saving a bad step, and the key `replay`."""

import resource
import shlex
import signal

import pytest

from probe_runner.errors import UsageError
from support import cli, probed, write_script

pytestmark = pytest.mark.usefixtures("warm")

SCRIPT = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.floor = 0.0
        self.frozen, self.last = nn.Linear(4, 300).requires_grad_(False), nn.Linear(300, 1)

    def forward(self, x):
        return self.last(self.frozen(x / (x.norm(dim=1, keepdim=True) + self.floor)))

torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.last.parameters())
data, counts = torch.rand(40, 4), torch.ones(40, 1)
FAULT
for step in range(5):
    x, count = data[8 * step : 8 * step + 8], counts[8 * step : 8 * step + 8]
    y = model(x)
    loss = (y / count).mean()
    if step == 3:
        loss = loss + 0.5 * count.max().sqrt()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
IN_MODEL, IN_LOSS, IN_BRANCH = "data[29] = 0", "counts[29] = 0", "counts[24:32] = -1"


def script(fault, old="", new=""):
    assert old in SCRIPT
    return write_script(SCRIPT.replace("FAULT", fault).replace(old, new))


def guarded(fault, **options):
    return probed("guard", script(fault), options)


def replayed(run, *script_arguments, task="overflow_check"):
    return probed(task, script(*script_arguments), replay=run.path)


@pytest.mark.parametrize(
    ("fault", "old", "new"),
    [
        (IN_MODEL, "self.floor = 0.0", "self.floor = 1e-6"),
        (IN_MODEL, "+ self.floor", "+ 1e-6"),
        (IN_MODEL, "model(x)", "model(x + 1e-3)"),
        (IN_MODEL, "    y = model", "    x = x.clamp(min=1e-3)\n    y = model"),
        (IN_LOSS, "y / count", "y / count.clamp(min=1)"),
        (IN_LOSS, "(y / count).mean()", "y.sum() / count.sum()"),
        (IN_LOSS, "    y = model", "    count = count + 1\n    y = model"),
        (IN_LOSS, "    loss = (y", "    count.clamp_(min=1)\n    loss = (y"),
        (IN_LOSS, "loss = (y / count).mean()", "kept = count > 0\n    loss = y[kept].mean()"),
    ],
)
def test_a_fix_makes_the_replay_clean(fault, old, new):
    run = guarded(fault)
    assert (run.findings[0].step, run.findings[0].details["sample"]) == (3, 5)
    assert replayed(run, fault, old, new).status == "clean"


@pytest.mark.parametrize(
    ("fault", "old", "new"),
    [
        (IN_MODEL, "model(x)", "model(2 * x)"),
        (IN_MODEL, "data[8 * step : 8 * step + 8]", "data[8 * step : 8 * (step + 1)].float()"),
        (IN_LOSS, "y / count", "y / count.clamp(min=0)"),
        (IN_LOSS, "(y / count).mean()", "(y * count.reciprocal()).sum()"),
        (IN_LOSS, "import torch\n", "# Lines move.\n\nimport torch\n"),
    ],
)
def test_an_edit_that_fixes_nothing_still_fails_on_todays_line(fault, old, new):
    found = replayed(guarded(fault), fault, old, new).findings[0]
    assert (found.kind, found.step) == ("origin", 3)
    assert ("norm" if fault == IN_MODEL else "count") in found.details["source"]


def test_an_edit_in_a_branch_is_tried_once_the_script_gets_there():
    run = guarded(IN_BRANCH)
    assert replayed(run, "", "max().sqrt()", "max().abs().sqrt()").status == "clean"
    old = "3:\n        loss = loss + 0.5 * count.max()"
    never = replayed(run, "", old, old.replace("3", "99") + ".abs()")
    assert never.findings[0].op == "sqrt"
    assert any("The replay ran the old" in note for note in never.notes)


@pytest.mark.parametrize(
    ("loss", "old", "new"),
    [
        # Only the edited statement uses this tensor from outside the tape.
        ("(y / torch.from_numpy(np.array(count.tolist()))).mean()", "mean", "sum"),
        ("y.pow(2).sum() / count.min().item()", "pow(2)", "abs()"),
        # At step 0 the variable is 1, which the statement also spells out.
        ("(y * 1).sum() / (1 - step / 3)", "sum", "mean"),
    ],
)
def test_edited_code_gets_the_saved_steps_values_and_not_the_first_steps(loss, old, new):
    fault, line = f"import numpy as np; {IN_LOSS}", "(y / count).mean()"
    run = probed("guard", script(fault, line, loss))
    found = replayed(run, fault, line, loss.replace(old, new)).findings[0]
    assert (found.op, found.step) == ("div", 3)


def test_edited_code_that_needs_a_value_which_the_capsule_lacks_confirms_nothing():
    fault = f"import numpy as np; {IN_LOSS}; other = torch.from_numpy(np.ones((2, 8, 1)))"
    run = replayed(guarded(IN_LOSS), fault, "y / count", "y / other")
    assert run.status == "failed" and "says nothing about a fix" in run.report["error"]


@pytest.mark.parametrize("task", ["guard", "checkup", "tensor_check", "grad_probe"])
def test_every_task_finds_the_fault_at_the_original_step(task):
    run = replayed(guarded(IN_LOSS), "", task=task)
    assert run.report["error"] is None and run.findings[0].step == 3


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("300", "200", "Net#0.frozen.weight has shape (300, 4) in the capsule, and has shape (200"),
        ("frozen", "stem", "Net#0.frozen.weight has shape (300, 4) in the capsule, and is missing"),
        ("Net", "Other", "uses Net#0, and the script's models are: Other#0"),
        ("range(5)", "range(0)", "The script ended before a step"),
    ],
)
def test_a_script_that_does_not_fit_fails_and_names_the_difference(old, new, words):
    run = replayed(guarded(IN_LOSS), IN_LOSS, old, new)
    assert run.status == "failed" and words in run.report["error"]


@pytest.mark.parametrize("name", ["capsule.json", "tensors-0000.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "cut", "changed"])
def test_a_damaged_capsule_is_refused(name, damage):
    run = guarded(IN_LOSS)
    path = run.path / "rank0" / "capsule-step3" / name
    content = path.read_bytes()
    path.write_bytes(content[:-50] if damage == "cut" else content.replace(b"3", b"4"))
    if damage == "missing":
        path.unlink()
    with pytest.raises(UsageError, match=name):
        replayed(run, IN_LOSS)


def test_a_run_without_a_capsule_is_refused():
    with pytest.raises(UsageError, match="holds no capsule"):
        replayed(guarded(""), "")


def test_what_the_budget_leaves_out_is_said_and_comes_from_the_script():
    size = sum(f.stat().st_size for f in guarded(IN_LOSS).path.glob("rank0/caps*/*.safetensors"))
    run = guarded(IN_LOSS, capsule_budget_mb=(size - 8000) / 1e6)
    assert "The capsule lacks the frozen weights" in run.notes[0]
    assert replayed(run, IN_LOSS).findings[0].op == "div"
    assert "differs from the run's" in replayed(run, IN_LOSS, "seed(0)", "seed(1)").report["error"]
    assert "over task.capsule_budget_mb" in guarded(IN_LOSS, capsule_budget_mb=1e-3).notes[0]


def test_a_large_dataset_stays_out_of_the_capsule():
    path = script(IN_MODEL, "torch.rand(40, 4)", "torch.rand(1_200_000, 4)")
    run = probed("guard", path)
    assert sum(each.stat().st_size for each in run.path.glob("rank0/caps*/*")) < 1e6
    assert probed("overflow_check", path, replay=run.path).findings[0].step == 3


def test_a_full_disk_loses_the_capsule_only():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, -1))"
    try:
        run = probed("guard", script(f"{IN_LOSS}; {limit}", "300", "30_000"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert run.findings[0].op == "div" and "No capsule was saved" in run.notes[0]
    assert not list(run.path.glob("rank0/*capsule*"))


def test_a_kill_while_saving_loses_the_capsule_only():
    limit = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, -1))"
    )
    done = cli("task=guard", "--", script(f"{IN_LOSS}; {limit}", "300", "30_000"))
    assert done.returncode == 3 and "div made" in done.stdout and "replay=" not in done.stdout


def test_the_printed_command_replays_the_step():
    script(IN_LOSS).rename("my train.py")
    done = cli("task=guard", "--", "my train.py")
    [line] = [each for each in done.stdout.splitlines() if each.startswith("rerun")]
    _, program, *words = shlex.split(line)
    again = cli(*words)
    assert (done.returncode, program, again.returncode) == (1, "probe-runner", 1)
    assert "step 3, phase forward, op div" in again.stdout
