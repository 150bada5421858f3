"""overflow_check in front of the libraries that people train with."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from support import WORKLOADS, cli, latest, probed, run_script

pytestmark = pytest.mark.usefixtures("warm")

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("script", "op", "module"), [("trainer", "log", ""), ("lit", "sqrt", "net.0")]
)
def test_training_loops_are_unchanged_and_their_faults_found(script, op, module):
    main = runpy.run_path(str(SCRIPTS / f"{script}.py"))["main"]
    bare, weights = main(), {}
    healthy = probed("overflow_check", lambda: weights.update(main()), level="mix")
    assert healthy.status == "clean"
    assert all(torch.equal(weights[name], tensor) for name, tensor in bare.items())
    first = probed("overflow_check", lambda: main(faulty_step=2), level="mix").findings[0]
    assert (first.kind, first.step, first.phase) == ("origin", 2, "forward")
    assert (first.op, first.module, Path(first.file).stem) == (op, module, script)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_hydra_app_with_loader_workers_and_compile(start, request):
    if start == "fork":  # This one checks the hooks that wait for torch and its compiler to load.
        request.getfixturevalue("cold")
    script = SCRIPTS / "hydra_workers.py"
    result = cli("--", script, f"+start={start}", "hydra.job.chdir=true", "hydra.run.dir=own")
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    run = latest("overflow_check")
    assert (run.findings[0].phase, run.findings[0].step, run.findings[0].line) == ("data", 2, 21)
    assert [path.name for path in run.path.glob("rank*")] == ["rank0"]
    assert any("torch.compile was switched off" in note for note in run.notes)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it recompiles under a dispatch mode")
def test_compiled_code_can_stay_compiled():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def work():
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for scale in (1, 1, 0):
            (compiled(torch.ones(2)).sum() / scale).backward()
            optimizer.step()

    graphs = []
    run = probed("overflow_check", work, level="mix", compile="keep")
    assert len(graphs) == 1 and (run.findings[0].op, run.findings[0].step) == ("div", 2)
    assert any("inside torch.compile was not observed" in note for note in run.notes)


@pytest.fixture(scope="module")
def pretrained():
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    return WORKLOADS / "pretrained_lm.py"


def test_pretrained_model_is_clean(pretrained):
    assert probed("overflow_check", pretrained).status == "clean"


def test_pretrained_model_in_pure_half_fails_in_the_optimizer(pretrained):
    first = probed("overflow_check", lambda: run_script(pretrained, "--half")).findings[0]
    assert (first.kind, first.phase, first.step, first.line) == ("origin", "optimizer", 0, 25)
    assert "eps" in first.details["cause"]
