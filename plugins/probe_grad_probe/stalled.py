"""Finds parameters that do not learn: they get no gradient, or their weights do not move."""

import re
from collections.abc import Collection

import pandas as pd

from probe_grad_probe.history import MOMENT, SERIES, History
from probe_grad_probe.tables import MANUAL
from probe_runner.plugin import Finding, counted, listed

# A gradient has stopped once it flowed in every step for a while, and then in none for a while.
MIN_STEPS_FLOWING = 2
MIN_STEPS_STOPPED = 3

_DEAD_ADVICE = {
    "cut": (
        "The loss does not depend on it in the autograd graph: its output is unused, detached, "
        "made under no_grad or passed through an operation without a derivative.",
        "Reconnect it to the loss, or freeze it with requires_grad_(False).",
    ),
    "idle": (
        "Its module was not called, and nothing else used it on the way to the loss.",
        "Use it in the forward pass, or remove or freeze it.",
    ),
    "zeros": (
        "It is in the graph, but a factor on its way to the loss is zero: dead ReLUs, a saturated "
        "activation, a clamp or mask, an input of zeros, or underflow.",
        "Look at the module's input and at what follows it, and lower the learning rate if "
        "the gradient died during training.",
    ),
}

HALF_DTYPES = ("float16", "bfloat16")
# The share of updates that rounding swallows. Healthy fp32 training with plain SGD loses most of
# them in its quietest layers, so there only a standstill counts.
HALF_MEDIUM, HALF_HIGH, FULL_HIGH = 0.75, 0.9, 0.99


def dead_gradients(history: History, explained: Collection[str]) -> list[Finding]:
    """One finding per module, nearest to the loss first: the backward pass starts there."""
    lives = _lives(history)
    lives = lives[~lives["name"].isin(explained)].copy()
    if lives.empty:
        return []
    lives[["severity", "mitigation"]] = [_dead_severity(life) for life in lives.to_dict("records")]
    dead = lives[lives["severity"] != ""].copy()
    dead["kind"] = dead["present"].map({True: "zero_gradient", False: "no_gradient"})
    dead = dead.sort_values(["step", "layer_lives", "order"], ascending=[True, True, False])
    groups = dead.groupby(["layer", "kind", "severity"], sort=False)
    return [_dead_finding(history, rows.sort_values(["order", "rank"])) for _, rows in groups]


def _lives(history: History) -> pd.DataFrame:
    """A row for each parameter whose gradient is dead at the end, with what decides severity."""
    rows = history.applied
    rows = rows[rows["complete"] | ~rows["has_grad"] | rows["live"]]
    live = rows["live"].groupby([rows["rank"], rows["name"]])
    flowed = live.cumsum()
    tail = ~rows["live"] & (flowed == live.transform("sum"))
    gap = ~rows["live"] & ~tail & ((flowed > 0) | ~rows["has_grad"])
    lives = rows[tail].groupby(SERIES).agg(
        step=("step", "first"), steps=("step", "size"), present=("has_grad", "any"),
        called=("called", "any"), optimizer=("optimizer", "max"), layer=("layer", "first"),
        order=("order", "first"), bias=("bias", "first"),
    )  # fmt: skip
    # In compiled code, no call of an inner module is seen.
    lives["called"] |= not (rows["called"] & (rows["layer"] != "")).any()
    lives["flowed"] = live.sum()
    lives["called_before"] = (
        (rows["called"] & rows["live"]).groupby([rows["rank"], rows["name"]]).any()
    )
    lives = lives.reset_index()
    last = rows.drop_duplicates(SERIES, keep="last")
    lives["layer_lives"] = lives["layer"].isin(last.loc[last["live"], "layer"])
    routed = {_sibling_pattern(name) for name in rows.loc[gap, "name"].unique()}
    lives["routed"] = [_sibling_pattern(name) in routed for name in lives["name"]]
    starting = last["live"] & (last["weight_norm"] == 0) & ~last["bias"]
    lives["zero_start"] = starting.any()
    lives["all_zero"] = not last["live"].any()
    lives["manual"] = history.by_hand
    return lives


def _dead_severity(life: dict) -> tuple[str, str]:
    """The severity, empty for no finding, and the reason why it is not `high`."""
    if life["optimizer"] == MANUAL and not life["manual"]:
        return "", ""  # The script's optimizer leaves it out, so it may be a teacher or an average.
    if life["present"] and life["bias"] and life["layer_lives"]:
        return "", ""  # A softmax or a normalisation cancels the shift.
    if life["flowed"]:
        return _stopped_severity(life)
    if life["present"] and life["zero_start"]:
        return "info", "A weight that starts at zero has not moved yet: observe more steps."
    if life["routed"]:
        return "medium", "Its siblings are used in some steps only, so its turn may still come."
    return "high", ""


def _stopped_severity(life: dict) -> tuple[str, str]:
    if life["routed"] or life["steps"] < MIN_STEPS_STOPPED:
        return "", ""
    if not life["called"] and (life["called_before"] or not life["present"]):
        return "info", "Its module was not called in those steps."
    if life["flowed"] < MIN_STEPS_FLOWING and not life["called_before"]:
        return "info", "It may be used in some steps only."
    if life["present"] and life["all_zero"]:
        return "", ""  # `collapsed` judges the whole model, by its loss.
    return "high", ""


def _dead_finding(history: History, rows: pd.DataFrame) -> Finding:
    first = rows.iloc[0]
    what = "only zeros as a gradient" if first["present"] else "no gradient"
    when = f"in {'all ' * int(first['steps'] > 1)}{counted(first['steps'], 'observed step')}"
    if first["flowed"]:
        flowed = counted(first["flowed"], "step")
        when = f"from step {first['step']} on, after {flowed} with a gradient"
    ranks = f" on rank {first['rank']}" if history.several_ranks else ""
    message = f"{listed(rows['name'])} got {what}{ranks} {when}. {first['mitigation']}".strip()
    cause, remedy = _DEAD_ADVICE[
        "zeros" if first["present"] else "cut" if first["called"] else "idle"
    ]
    return history.finding(
        first["severity"], first["kind"], message, first, "backward",
        cause=cause, remedy=remedy, **history.concerned(rows),
    )  # fmt: skip


def _sibling_pattern(name: str) -> str:
    """What the same parameter of each expert, head or layer in a list has in common."""
    return re.sub(r"\d+", "#", name)


def lost_updates(history: History, explained: Collection[str]) -> list[Finding]:
    """One finding per dtype and severity, on the module that loses the most."""
    rows = _at_full_rate(history)
    rows = rows[rows["main"] & (rows["update_tried"] > 0) & ~rows["name"].isin(explained)]
    layers = rows.groupby(SERIES, as_index=False).agg(
        step=("step", "first"), tried=("update_tried", "sum"), lost=("update_lost", "sum"),
        order=("order", "first"), ndim=("ndim", "first"), dtype=("weight_dtype", "first"),
        lr=("lr", "max"), warming_up=("warming_up", "any"), numel=("numel", "first"),
        weight_norm=("weight_norm", "first"),
    )  # fmt: skip
    layers["share"] = layers["lost"] / layers["tried"]
    layers["severity"] = [_lost_severity(layer) for layer in layers.to_dict("records")]
    stuck = layers[layers["severity"] != ""]
    stuck = stuck.sort_values(["share", "order"], ascending=[False, True])
    return [
        _lost_finding(history, group)
        for _, group in stuck.groupby(["dtype", "severity"], sort=False)
    ]


def _at_full_rate(history: History) -> pd.DataFrame:
    """The steps that meant to move the weights: not the ends of a schedule, nor accumulation."""
    rows = history.applied
    rates = rows.groupby(SERIES)["lr"]
    peak = rates.transform("max")
    last_change = rates.diff().groupby(rates.ngroup()).transform("last")
    rows = rows.assign(warming_up=(rates.transform("last") == peak) & (last_change > 0))
    if history.by_hand:
        return rows[_updated_by_hand(rows)]
    return rows[(rows["optimizer"] != MANUAL) & (peak != 0) & ~(rows["lr"] < peak / 2)]


def _updated_by_hand(rows: pd.DataFrame) -> pd.Series:
    """Which rows come from a step in which the script applied its gradients.

    Those are the steps in which some weight moved. If none ever did, half-precision weights are
    taken to have lost every update.
    """
    moved = rows["update_lost"] < rows["update_tried"]
    if not moved.any() and rows["step"].nunique() > 1:
        return rows["weight_dtype"].isin(HALF_DTYPES)
    return moved.groupby([rows[key] for key in MOMENT]).transform("any")


def _lost_severity(layer: dict) -> str:
    if layer["dtype"] in HALF_DTYPES:
        if layer["share"] >= HALF_HIGH and not layer["warming_up"]:
            return "high"
        return "medium" if layer["share"] >= HALF_MEDIUM else ""
    stuck = layer["share"] >= FULL_HIGH and not layer["warming_up"]
    # A normalisation's scale is near 1, far coarser than the weights that the rate is set for.
    is_scale = layer["ndim"] < 2 and layer["weight_norm"] < 10 * layer["numel"] ** 0.5
    return "high" if stuck and not is_scale else ""


def _lost_finding(history: History, layers: pd.DataFrame) -> Finding:
    first = layers.iloc[0]
    rate = "" if pd.isna(first["lr"]) else f" at a learning rate of {first['lr']:.3g}"
    message = (
        f"Updates are too small for {first['dtype']}: {first['share']:.0%} of the values of "
        f"{first['name']} that had a gradient did not change{rate}."
    )
    others = layers.loc[layers["name"] != first["name"], "name"]
    if len(others):
        message += f" It is much the same for {listed(others)}."
    remedy = "Raise the learning rate, or scale the weights down."
    if first["dtype"] in HALF_DTYPES:
        remedy = "Keep the weights in float32 and use autocast, or raise the learning rate."
    return history.finding(
        first["severity"], "update_too_small", message, first, "optimizer",
        cause="An update under half the gap between two neighbouring values is rounded away.",
        remedy=remedy, share=first["share"], **history.concerned(layers),
    )  # fmt: skip


def never_updated(history: History) -> list[Finding]:
    """Parameters that get gradients, that no optimizer holds, and that nothing else changes."""
    series = history.applied.groupby(SERIES, as_index=False).agg(
        step=("step", "first"), steps=("live", "sum"), optimizer=("optimizer", "max"),
        weights=("weight_norm", "nunique"), order=("order", "first"),
    )  # fmt: skip
    unheld = series[series["optimizer"] == MANUAL]
    left = unheld[(unheld["steps"] > 1) & (unheld["weights"] == 1)].sort_values("order")
    if left.empty:
        return []
    listing = history.watched
    late = left["name"].isin(listing["name"][listing["late"]] if "late" in listing else [])
    stale = stale_tensors(history)
    severity, remedy = "high", "Make the optimizer after the model's last change."
    if stale:
        cause = (
            "They were replaced after the optimizer was made. It still holds "
            f"{counted(len(stale), 'old tensor')}, which no model uses."
        )
    elif late.any():
        left, cause = left[late], "They were added to the model after its optimizer was made."
    else:
        severity = "info" if history.by_hand else "medium"
        cause = "They were left out of the optimizer."
        remedy = "Give them to the optimizer, or freeze them with requires_grad_(False)."
    message = f"{listed(left['name'])} got gradients and never changed: no optimizer holds them."
    return [
        history.finding(
            severity, "never_updated", message, left.iloc[0], "optimizer",
            cause=cause, remedy=remedy, stale=len(stale), **history.concerned(left),
        )
    ]  # fmt: skip


def stale_tensors(history: History) -> list[str]:
    """The optimizers' tensors that are in no model, and never had a gradient."""
    rows = history.applied[history.applied["optimizer"] != MANUAL]
    used = rows.groupby("name")["has_grad"].any()
    return [name for name in used.index[~used] if pd.isna(history.layers.at[name, "module"])]
