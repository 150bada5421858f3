"""Causes that lie before the first NaN or Inf, while the values were still finite."""

import io
import linecache

import pytest
import torch
from torch import nn

from probe_overflow_check import lineage
from support import CASES, probed


@pytest.mark.parametrize(
    ("script", "line", "words"),
    [
        ("pcm_frame_energy.py", 17, "wrapped around"),
        ("shadow_weights_half_eval.py", 17, "grew for 118 steps"),
        ("finetune_from_download.py", 30, "came in with the data"),
        ("grpo_clipped_ratio.py", 36, "exp made +Inf"),
    ],
)
def test_the_first_cause_is_named(script, line, words):
    first = probed("overflow_check", CASES / "finite" / script).findings[0]
    cause = first.details.get("upstream", [first])[0]
    assert (first.severity, cause["line"]) == ("critical", line) and words in cause["message"]


def upstream(work):
    """The source line and sentence of each hop."""
    first = probed("overflow_check", work).findings[0]
    assert first.kind == "origin"
    hops = first.details.get("upstream", [])
    assert all(set(hop) == {"file", "line", "step", "op", "message"} for hop in hops)
    return [(linecache.getline(hop["file"], hop["line"]), hop["message"]) for hop in hops]


def train_on(values):
    (values.float() * torch.ones((), requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: torch.tensor([100], dtype=torch.int8).mul_(2), "mul"),
        (lambda: torch.tensor([50_000], dtype=torch.int32) ** 2, "pow"),
        (lambda: torch.arange(1, 22).cumprod(0)[torch.tensor([20])], "cumprod"),
        (lambda: torch.tensor([200]).to(torch.int8), "to_copy"),
        (lambda: 200 - (torch.tensor([3], dtype=torch.uint8) - 4).float(), "sub"),
    ],
)
def test_an_integer_that_wraps_is_found_in_any_op(make, op):
    ((_, message),) = upstream(lambda: train_on(make().float().sqrt()))
    assert message.startswith(f"{op} wrapped around")


def test_a_hash_that_wraps_on_purpose_and_only_picks_rows_is_not_blamed():
    def work():
        rows = (torch.tensor([70_000], dtype=torch.int32) * 40_503 % 4).long()
        train_on(torch.full((4,), -1.0)[rows].sqrt())

    assert upstream(work) == []


@pytest.mark.parametrize("results_kept", [4096, 16])
def test_a_state_that_grows_out_of_place_is_found_however_long_a_step_is(results_kept, monkeypatch):
    monkeypatch.setattr(lineage, "_RECENT", results_kept)

    def work():
        model, state = nn.Linear(2, 2), torch.ones(2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for _ in range(12):
            (model(torch.ones(2)) + state.half()).sum().backward()
            state = state * 3
            optimizer.step()

    ((source, message),) = upstream(work)
    assert "state * 3" in source and "grew for 10 steps" in message


def test_a_loaded_weight_that_is_too_large_for_float16_is_named():
    checkpoint, state = io.BytesIO(), nn.Linear(4, 4).state_dict()
    state["weight"][0, 0] = 3e4
    torch.save(state, checkpoint)

    def work():
        model = nn.Linear(4, 4)
        model.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
        model.half()(torch.full((4,), 5.0).half()).sum().backward()

    ((source, message),) = upstream(work)
    assert "load_state_dict" in source and "3e+04 in parameter weight" in message


def test_a_loaded_variance_that_is_negative_is_named():
    def work():
        norm = nn.BatchNorm1d(2).eval()
        norm.load_state_dict({"running_var": torch.tensor([1.0, -1.0])}, strict=False)
        norm(torch.ones(3, 2)).sum().backward()

    ((source, message),) = upstream(work)
    assert "load_state_dict" in source and "buffer running_var" in message


class Schedule(nn.Module):
    def __init__(self):
        super().__init__()
        betas = torch.linspace(0, 0.5, 4)
        self.register_buffer("kept", (1 - betas).cumprod(0))

    def forward(self, time):
        return 1 / (1 - self.kept[time])


def test_a_table_made_at_set_up_is_followed_to_its_first_line():
    def work():
        schedule = Schedule()
        for time in (2, 1, 0):
            train_on(schedule(torch.tensor([time])))

    (table, message), (betas, _) = upstream(work)
    assert "register_buffer" in table and "buffer kept" in message and "linspace" in betas


def test_a_probability_that_rounded_to_zero_is_named():
    def work():
        shares = torch.tensor([0.0, 200.0]).softmax(0)
        train_on(shares[torch.tensor([0])].log())

    ((source, message),) = upstream(work)
    assert "softmax" in source and "rounded to zero" in message


def test_the_line_that_computed_a_bad_operand_is_named():
    def work():
        x = torch.ones(4, 3)
        spread = x.std(0)
        width = 2 * spread[None]
        train_on(x / width)

    ((source, message),) = upstream(work)
    assert "x.std(0)" in source and message == "The operand comes from the result of std."
