"""Two real ranks over gloo, under each launcher."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import CASES, cli, latest

pytestmark = pytest.mark.usefixtures("warm")

SCRIPT = Path(__file__).with_name("parallel.py")


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(launcher):
    port = free_port()
    return {
        "nproc": ["nproc=2", "--", SCRIPT],
        "torchrun": ["--", "torchrun", "--nproc-per-node=2", f"--master-port={port}", SCRIPT],
        "accelerate": [
            *("--", "accelerate", "launch", "--multi_gpu", "--num_processes=2"),
            *(f"--main_process_port={port}", SCRIPT),
        ],
        "spawn": ["--", SCRIPT, "--start=spawn"],
        "fork": ["--", SCRIPT, "--start=fork"],
    }[launcher]


def digests(folder):
    return [(folder / f"digest{rank}").read_text() for rank in (0, 1)]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    command = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, SCRIPT, "--start=fork"]
    subprocess.run(command, cwd=folder, check=True, timeout=300)
    return digests(folder)


@pytest.mark.parametrize(
    ("task", "level", "launcher"),
    [
        ("overflow_check", "mix", "accelerate"),
        ("tensor_check", "mix", "spawn"),
        ("grad_probe", "L1", "fork"),
        ("free_benchmark", "mix", "torchrun"),
    ],
)
def test_one_run_and_the_same_bits(task, level, launcher, bare):
    result = cli(f"task={task}", f"level={level}", *launch(launcher))
    assert result.returncode == 0, result.stdout + result.stderr
    assert digests(Path.cwd()) == bare
    assert [path.name for path in Path("outputs", task).glob("v*")] == ["v001"]
    assert [process.state.rank for process in latest(task).processes] == [0, 1]


def test_the_rank_where_a_value_was_born_is_named():
    result = cli("nproc=2", "--", CASES / "ranks" / "ddp_one_bad_rank.py")
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    origin, received = latest("overflow_check").findings
    assert (origin.rank, origin.step, origin.op, origin.line) == (1, 2, "log", 10)
    assert origin.details["received_by"] == [0]
    assert (received.kind, received.rank) == ("received", 0)


@pytest.mark.parametrize("kind", ["fsdp", "tp"])
def test_the_origin_is_found_through_sharding(kind):
    assert cli(*launch("fork"), "--fault", "--kinds", kind).returncode == 1
    origins = [each for each in latest("overflow_check").findings if each.kind == "origin"]
    assert [(each.rank, each.step, each.op, each.module) for each in origins] == [
        (1, 1, "pow", "2")
    ]


def test_ranks_filters():
    assert cli("task=tensor_check", "ranks=0", *launch("fork"), "--kinds", "ddp").returncode == 0
    assert latest("tensor_check").records["rank"].unique().tolist() == [0]
