import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from probe_runner import UsageError
from support import probed

DUMPS = sorted((Path(__file__).with_name("peer_dumps")).glob("msprobe-*"))
NEWEST = Path(__file__).with_name("peer_dumps") / "msprobe-26.2.0"


class Peer(nn.Module):
    """The model that the dumps were made of."""

    def __init__(self, eps):
        super().__init__()
        self.emb, self.norm, self.qkv = nn.Embedding(32, 8), nn.LayerNorm(8, eps), nn.Linear(8, 24)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.head = nn.Linear(8, 32)

    def forward(self, ids):
        x = self.emb(ids)
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, dim=-1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1)
        return self.head(x + self.mlp(x))


def ours(level, eps=1e-5):
    def work():
        torch.manual_seed(0)
        model, ids = Peer(eps), torch.randint(32, (2, 6))
        F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()

    return probed("tensor_check", work, level=level).path


def edited(change):
    folder = Path(shutil.copytree(NEWEST, "dump", copy_function=shutil.copyfile))
    (file,) = folder.glob("step0/*/dump.json")
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    "pair", list(itertools.combinations(DUMPS, 2)), ids=lambda p: p[0].name + p[1].name
)
def test_dumps_of_one_model_agree_on_statistics_alone(compare, pair):
    analysis = compare(*pair)
    assert analysis.alarms == []
    assert "statistics alone" in analysis.notes[0]
    assert "identical" not in analysis.summary


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_our_run_of_that_model_agrees_with_each_dump(compare, level):
    run = ours(level)
    for dump in DUMPS:
        assert compare(dump, run).alarms == compare(run, dump).alarms == []


def test_a_fault_in_our_run_is_found_against_a_dump(compare):
    (finding,) = compare(NEWEST, ours("mix", eps=1e-2)).alarms
    assert (finding.module, finding.op, finding.phase) == ("norm", "layer_norm", "forward")


@pytest.mark.parametrize("value", [9.0, float("nan")])
def test_a_fault_in_a_dump_is_found_with_its_line(compare, value):
    def change(content):
        for name in ("Functional.gelu.0.forward", "Module.mlp.1.GELU.forward.0"):
            content["data"][name]["output"][0] |= {"Norm": value, "Max": value}

    first = compare(NEWEST, edited(change)).alarms[0]
    assert (first.module, first.op, first.file, first.line) == ("mlp.1", "gelu", "run_peer.py", 36)


@pytest.mark.parametrize("data", [None, [], {"Torch.add.0.forward": 3}, {}])
def test_a_damaged_or_empty_dump_is_refused(compare, data):
    with pytest.raises(UsageError, match="damaged|nothing in common"):
        compare(NEWEST, edited(lambda content: content.update(data=data)))


def test_exact_is_refused_without_hashes(compare):
    with pytest.raises(UsageError, match="statistics alone"):
        compare(NEWEST, NEWEST, exact=True)
