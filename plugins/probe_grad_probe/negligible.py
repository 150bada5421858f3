"""Finds gradients that are there, and yet too small to teach anything."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from probe_grad_probe.history import SERIES, History
from probe_grad_probe.tables import MANUAL
from probe_runner.plugin import Finding, dtype_info, listed

# A model's gradient is gone when its norm is this small a share of its first one.
GONE = 1e-6
MIN_STEPS_GONE = 3
# A sample at the edge of a clamp may still bring a gradient now and then.
MIN_SHARE_GONE = 0.8
# Shares of the loss's first value: it is as good as zero, or it has come down a long way.
ZERO_LOSS, SMALL_LOSS = 1e-5, 0.01
# A loss that varies by less than this share is constant.
STEADY_LOSS = 1e-3

# Rounding leaves a gradient of at most this many epsilons of the largest one.
NOISE_EPSILONS = 4
# A true gradient can be as small, in the queries and keys of a new model. Then other layers have
# the sizes in between, while noise lies this far below them all.
NOISE_GAP = 1000
# Weights of this size are a gate that starts closed, such as a layer scale.
CLOSED_GATE = 1e-3


def collapsed(history: History) -> list[Finding]:
    """One finding for each optimizer whose gradients were all gone by the end of the run."""
    rows = history.applied
    rows = rows[rows["has_grad"] & ((rows["optimizer"] != MANUAL) | history.by_hand)]
    found = (_collapse(history, model) for _, model in rows.groupby("optimizer"))
    return [each for each in found if each is not None]


def _collapse(history: History, rows: pd.DataFrame) -> Finding | None:
    norms = rows.groupby("step")["norm"].max()
    norms = norms[(norms > 0).cummax()]
    if norms.empty:
        return None
    gone = norms <= GONE * norms.iloc[0]
    share_from_here = gone[::-1].expanding().mean()[::-1]
    starts = gone.index[gone & (share_from_here >= MIN_SHARE_GONE)]
    steps = gone.index[gone & (gone.index >= starts.min())] if len(starts) else starts
    if len(steps) < MIN_STEPS_GONE:
        return None
    before, after = history.losses[history.losses.index < steps[0]], history.losses.reindex(steps)
    exactly = not norms[steps].any()
    severity = _collapse_severity(before, after.dropna(), norms.iloc[0], exactly)
    if severity != "high" and not exactly:
        return None  # The model has converged.
    rows = rows[rows["step"] == steps[0]].sort_values("order", ascending=False)
    message = (
        f"Every gradient is {'zero' if exactly else 'next to zero'} in {len(steps)} of the "
        f"{(gone.index >= steps[0]).sum()} steps from step {steps[0]} on"
    )
    if after.notna().any() and len(before):
        message += f", at a loss of {after.median():.3g}, which began at {before.iloc[0]:.3g}"
    return history.finding(
        severity, "zero_gradient", f"{message}. {_VERDICTS[severity]}",
        rows.sort_values("main", ascending=False, kind="stable").iloc[0], "backward",
        **(_SATURATED if severity == "high" else {}), whole_model=True, **history.concerned(rows),
    )  # fmt: skip


_VERDICTS = {
    "high": "The model has stopped learning.",
    "medium": "The loss may have reached a flat minimum.",
    "info": "This loss has nothing left to teach.",
}
_SATURATED = {
    "cause": "The outputs lie where the loss is flat: past a clamp, or in a saturated softmax, "
    "sigmoid or tanh.",
    "remedy": "Compute the loss from logits, with no clamp. Normalise the inputs, or lower the "
    "learning rate, so that the outputs do not saturate.",
}


def _collapse_severity(before: pd.Series, after: pd.Series, norm: float, exactly: bool) -> str:
    """`before` and `after` are the losses around the collapse, `norm` the first gradient's."""
    if before.empty or after.empty:
        return "medium"
    level, start = after.median(), abs(before.iloc[0])
    # A policy gradient's loss may be zero by construction, and then says nothing.
    if abs(level) <= (ZERO_LOSS if exactly else SMALL_LOSS) * start or start <= ZERO_LOSS * norm:
        return "info"
    # At a true minimum the loss is the same for every batch, and was never lower.
    steady = after.max() - after.min() <= STEADY_LOSS * abs(level)
    lowest = level <= before.min() + SMALL_LOSS * abs(before.min())
    # A classifier whose logits have all died meets both tests too, but its loss has not come down.
    came_down = level <= SMALL_LOSS * start or not exactly
    return "medium" if steady and lowest and came_down else "high"


def only_noise(history: History, explained: Collection[str]) -> list[Finding]:
    """One finding per module whose gradient is zero on paper, and in practice rounding errors."""
    rows = history.applied
    rows = rows[rows["has_grad"] & rows["complete"]]
    rows = rows[(rows["optimizer"] != MANUAL) | history.by_hand]
    # The product says how far the loss moves when the weights change by a given share, so it does
    # not depend on their scale.
    rows = rows.assign(effect=rows["norm"] * rows["weight_norm"])
    moment = rows.groupby(["step", "repeat", "optimizer"])
    shares = rows[["norm", "effect"]] / moment[["norm", "effect"]].transform("max")
    rows = rows.assign(share=shares.max(axis=1), effect=shares["effect"])
    series = rows.groupby(SERIES, as_index=False).agg(
        step=("step", "first"), steps=("live", "sum"), share=("share", "max"),
        effect=("effect", "min"), norm=("norm", "median"), order=("order", "first"),
        bias=("bias", "first"), main=("main", "first"), dtype=("weight_dtype", "first"),
        weight_norm=("weight_norm", "first"), numel=("numel", "first"), layer=("layer", "first"),
    )  # fmt: skip
    series = series[(series["steps"] > 0) & ~series["bias"]]
    # Softmax and normalisation work in float32 under autocast too.
    epsilon = dtype_info("float64" if set(series["dtype"]) == {"float64"} else "float32").eps
    is_noise = series["share"] <= NOISE_EPSILONS * epsilon
    if not is_noise.any() or _has_closed_gate(series[~is_noise], epsilon):
        return []
    is_noise &= series["share"] * NOISE_GAP <= series.loc[~is_noise, "share"].min()
    noise = series[is_noise & series["main"] & ~series["name"].isin(explained)]
    noise = noise.sort_values("order", ascending=False).drop_duplicates("layer")
    return [_noise_finding(history, noise.loc[[at]]) for at in noise.index]


def _has_closed_gate(series: pd.DataFrame, epsilon: float) -> bool:
    """Behind such a gate the gradients are as small as noise, but they are real."""
    tiny = series["weight_norm"].between(0, CLOSED_GATE * np.sqrt(series["numel"]))
    still_shut = series["weight_norm"] > 0
    return bool((tiny & still_shut & (series["effect"] < epsilon / CLOSED_GATE)).any())


def _noise_finding(history: History, rows: pd.DataFrame) -> Finding:
    first = rows.iloc[0]
    message = (
        f"The gradient of {listed(rows['name'])} is only rounding noise: its norm is "
        f"{first['norm']:.2g}, and in no step over {first['share']:.1g} of the model's largest."
    )
    return history.finding(
        "high", "noise_gradient", message, first, "backward",
        cause="Its effect on the loss cancels out, as when a value is divided by itself or a scale "
        "is normalised away. An optimizer like Adam then moves it at random.",
        remedy="Remove what cancels it after this module, or freeze it.",
        norm=first["norm"], share=first["share"], **history.concerned(rows),
    )  # fmt: skip
