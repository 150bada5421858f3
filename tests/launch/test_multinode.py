"""Several parents that write one run."""

import os
import socket
from pathlib import Path

import pytest

from probe_runner.cli import main
from probe_runner.launch import multinode
from probe_runner.launch.request import Request
from support import latest, write_script

pytestmark = pytest.mark.usefixtures("warm")

WAIT_FOR_GO = """
    import pathlib, sys, time
    print("node", sys.argv[1])
    pathlib.Path(f"here{sys.argv[1]}").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.1)
    sys.exit(int(sys.argv[1]))
"""


def stored_versions():
    return sorted(set(os.listdir("outputs/stopper")) - {"latest"})


def as_rank(rank):
    return {**os.environ, "RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": "29999"}


def both_here():
    return len(list(Path().glob("here*"))) == 2


def test_two_torchrun_agents_write_one_run(start):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["torchrun", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = write_script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(())
        dist.all_reduce(total)
        print(f"rank {dist.get_rank()} of {total:.0f}")
        dist.destroy_process_group()
    """)
    agents = [start("task=stopper", "--", *torchrun, "--node-rank", n, script) for n in (0, 1)]
    assert [agent.wait(280) for agent in agents] == [0, 0]
    run = latest("stopper")
    assert (stored_versions(), run.ranks, run.status) == (["v001"], [0, 1], "clean")
    assert "rank 1 of 2" in (run.path / "entrypoint.node1.log").read_text()


def test_run_id_joins_any_commands_and_a_repeat_gets_a_new_version(start, eventually, capfd):
    write_script(WAIT_FOR_GO)
    parents = [start("task=stopper", "run_id=7", "--", "train.py", code) for code in (0, 5)]
    eventually(both_here)
    assert main(["task=stopper", "run_id=7", "level=L0", "--", "train.py", "0"]) == 2
    assert "other keys" in capfd.readouterr().err
    Path("go").touch()
    assert [parent.wait(120) for parent in parents] == [3, 3]
    error = latest("stopper").report["error"]
    assert stored_versions() == ["v001"] and "code 5" in error and "refused" not in error
    main(["task=stopper", "run_id=7", "--", "train.py", "0"])
    assert stored_versions() == ["v001", "v002"]


def test_a_dead_node_does_not_hang_the_other(start, eventually):
    write_script(WAIT_FOR_GO)
    parents = [start("task=stopper", "--", "train.py", n, env=as_rank(n)) for n in (0, 1)]
    eventually(both_here)
    parents[1].kill()
    assert parents[0].wait(120) == 3
    assert "Node 1: It died" in latest("stopper").report["error"]


def test_a_node_that_never_comes_is_named(monkeypatch):
    monkeypatch.setattr(multinode, "JOIN_SECONDS", 0)
    for name, value in as_rank(0).items():
        monkeypatch.setenv(name, value)
    assert main(["task=stopper", "run_id=x", "--", "python", "-c", "pass"]) == 3
    assert "Only 1 of 2 nodes" in latest("stopper").report["error"]


SRUN = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"}


def rendezvous(command, environ, **settings):
    return multinode.find_rendezvous(
        Request("stopper", settings, {}, command.split(), False, None), environ
    )


@pytest.mark.parametrize(
    ("command", "environ", "place"),
    [
        ("torchrun --nnodes 3 --node_rank=2 a.py", {}, (2, 3)),
        ("python -m torch.distributed.run --nnodes=1:4 --rdzv-backend c10d a.py", {}, (None, None)),
        ("torchrun a.py", {"PET_NNODES": "2", "PET_NODE_RANK": "1"}, (1, 2)),
        ("accelerate launch --num_machines 2 --machine_rank 1 a.py", {}, (1, 2)),
        ("deepspeed --no_ssh --num_nodes 2 --node_rank 1 a.py", {}, (1, 2)),
        ("deepspeed --hostfile hosts --num_nodes 2 a.py", {}, None),
        ("python a.py", SRUN, (1, 4)),
        ("torchrun --nproc-per-node 2 a.py --nnodes 2", SRUN, None),
        ("python a.py --nnodes 2", {"SLURM_JOB_ID": "9", "SLURM_NTASKS": "4"}, None),
    ],
)
def test_which_commands_are_nodes(command, environ, place):
    found = rendezvous(command, environ)
    assert (found and (found.index, found.size)) == place


@pytest.mark.parametrize(
    ("config", "flags", "place"),
    [
        ("num_machines: 2\nmachine_rank: 1", "", (1, 2)),
        ('{"num_machines": 3, "machine_rank": 0}', "--machine_rank 2", (2, 3)),
        ("num_machines: 2\nmachine_rank: 0\nrdzv_backend: c10d", "", (None, 2)),
        ("num_machines: 2", "--num_machines=1", None),
        ("num_machines: 2\ndeepspeed_config: {deepspeed_multinode_launcher: pdsh}", "", None),
        ("num_machines: [", "", None),
    ],
)
def test_accelerates_config_file_counts_as_its_flags_do(config, flags, place, tmp_path):
    path = tmp_path / "accelerate" / "default_config.yaml"
    path.parent.mkdir()
    path.write_text(config)
    named = rendezvous(f"accelerate launch --config_file {path} {flags} a.py", {})
    by_default = rendezvous(f"accelerate launch {flags} a.py", {"HF_HOME": str(tmp_path)})
    assert named == by_default and (named and (named.index, named.size)) == place


def test_what_deepspeed_passes_to_another_node_is_enough_to_attach():
    write_script("""
        import os, subprocess, sys
        passed = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
        rank = "import torch; torch.nn.Linear(1, 1)(torch.ones(1))"
        subprocess.run([sys.executable, "-c", rank], env=passed)
    """)
    assert main(["--", "train.py"]) == 0


def test_other_jobs_have_other_names():
    found = [
        rendezvous("python a.py", SRUN),
        rendezvous("python a.py", SRUN, seed=1),
        rendezvous("python a.py", {**SRUN, "SLURM_RESTART_COUNT": "1"}),
        rendezvous("torchrun --nnodes=2 --master-port=1 a.py", {}),
        rendezvous("torchrun --nnodes=2 --master-port=2 a.py", {}),
    ]
    assert len({each.name for each in found}) == len(found)
