"""Finds gradients of the wrong size: non-finite, spiking, or vanishing with depth."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from probe_grad_probe.history import MOMENT, SERIES, History
from probe_grad_probe.tables import MANUAL
from probe_runner.plugin import Finding, counted, listed

# Halving brings the default scale of 65536 below 1 in 17 skips. More is no longer a warm-up.
MAX_WARM_UP_SKIPS = 20
# A whole run of this many steps that applied none has failed, whatever the reason.
MIN_WASTED_RUN = 5

_TRACE_IT = "Run task=overflow_check, which names the operation and the line."

WINDOW = 50
# A shorter history says little about the range, so only a far larger leap counts.
FULL_HISTORY = 3
MAX_PASSES = 4
# The norm of a few values swings by more than any sensible factor from batch to batch.
MIN_STEADY_NUMEL = 8

# A layer with a gradient this much smaller than an earlier one's begins another branch.
NEW_BRANCH = 100.0
# A small scale or initialisation makes one or two large drops. Depth makes many.
MIN_DROP = 1.5
MIN_DROPS = 3
MANY_LAYERS = 20  # Over this many layers, even small drops add up.


def applied_nonfinite(history: History) -> list[Finding]:
    """Only the first step: it spoils the weights, and so every gradient after it."""
    rows = history.distinct
    bad = rows[rows["bad"] & ~rows["skipped"]]
    if bad.empty:
        return []
    steps = bad["step"].nunique()
    bad = bad[bad["step"] == bad["step"].min()]
    # Backward starts at the loss, so the last module to run is the first that it spoiled.
    nearest = bad.loc[bad["order"].idxmax(), "layer"]
    first = bad[bad["layer"] == nearest].sort_values(["order", "rank"]).iloc[0]
    others = bad.loc[bad["name"] != first["name"]].sort_values("order", ascending=False)["name"]
    message = (
        f"A gradient with {first['num_nan']} NaN and {first['num_inf']} Inf among "
        f"{first['numel']} values was applied to {first['name']} at step {first['step']}."
    )
    if len(others):
        message += f" So were those of {listed(others)}."
    cause = "The value arose in this module's backward, in what follows it, or in the loss."
    return [
        history.finding(
            "critical", "nonfinite_gradient", message, first, "backward",
            cause=cause, remedy=_TRACE_IT, count=steps, **history.concerned(bad),
        )
    ]  # fmt: skip


def endless_skips(history: History) -> list[Finding]:
    """Skips are how a GradScaler finds its scale. They are a fault only if they never end."""
    rows = history.distinct
    rows = rows[(rows["optimizer"] != MANUAL) | history.by_hand]
    last_applied = rows["step"].where(~rows["skipped"], -1).groupby(rows["optimizer"])
    tail = rows[rows["step"] > last_applied.transform("max")]
    # A trainer shows no gradients for a step that it skips.
    tail = tail[tail["bad"] | ~tail.groupby("step")["has_grad"].transform("any")]
    skips = tail["step"].nunique()
    severity = _skip_severity(history, skips)
    if severity is None:
        return []
    last = tail[tail["step"] == tail["step"].max()]
    first = last.loc[last["order"].idxmax()].copy()
    first["step"] = tail["step"].min()
    whose = f"the gradient of {first['name']}" if first["bad"] else "a gradient"
    message = (
        f"Every step from {first['step']} on was skipped ({counted(skips, 'step')}): {whose} "
        "stays non-finite, so the model does not train."
    )
    return [
        history.finding(
            severity, "all_steps_skipped", message, first, "optimizer",
            cause="The loss scale is not to blame, or is still far too high.", remedy=_TRACE_IT,
            count=skips, **history.concerned(last),
        )
    ]  # fmt: skip


def _skip_severity(history: History, skips: int) -> str | None:
    if skips >= MAX_WARM_UP_SKIPS:
        return "high"
    if not skips or not history.distinct["skipped"].all():
        return None
    return "high" if skips >= MIN_WASTED_RUN and history.all_steps else "medium"


def spikes(history: History, factor: float, ignored: Collection[str]) -> list[Finding]:
    """One finding for each run of consecutive steps, on the parameter that rose the most."""
    rows = history.applied[~history.applied["name"].isin(ignored)]
    rows = rows.loc[rows["live"], [*SERIES, *MOMENT, "norm", "numel", "optimizer"]]
    hits = _hits(rows, factor)
    if hits.empty:
        return []
    # A converged model meets a hard batch now and then, so a spike is `high` only if it is the
    # largest norm of the run so far, or a very large leap.
    hits["high"] = hits["norm"] > hits["record"]
    hits["high"] |= hits["norm"] >= factor**2 * hits["usual_high"]
    places = pd.Index(rows["step"].unique()).get_indexer(hits["step"])
    episodes = (pd.Series(places, index=hits.index).diff() > 1).cumsum()
    return [_spike_finding(history, episode) for _, episode in hits.groupby(episodes)]


def _hits(rows: pd.DataFrame, factor: float) -> pd.DataFrame:
    """One spike in the history would hide the next, so those found are taken out of it."""
    norms = rows["norm"]
    for _ in range(MAX_PASSES):
        judged = _against_history(rows, norms)
        spiked = _is_spike(judged, factor)
        if norms[spiked].isna().all():
            break
        norms = norms.mask(spiked)
    return judged[spiked].copy()


def _against_history(rows: pd.DataFrame, norms: pd.Series) -> pd.DataFrame:
    """Add what each parameter's earlier norms were."""
    rows = rows.copy()
    series = rows.groupby(SERIES).ngroup()
    earlier = norms.groupby(series).shift().groupby(series)
    window = earlier.rolling(WINDOW, min_periods=1)
    rows["known"] = window.count().droplevel(0) >= FULL_HISTORY
    rows["usual"] = window.median().droplevel(0)
    rows["usual_high"] = window.quantile(0.9, interpolation="higher").droplevel(0)
    rows["record"] = earlier.cummax().groupby(series).ffill()
    largest = rows.groupby([*MOMENT, "optimizer"])["usual"]
    rows["usual_largest"] = largest.transform("max")
    rows["ratio"] = rows["norm"] / rows["usual"]
    return rows


def _is_spike(rows: pd.DataFrame, factor: float) -> pd.Series:
    leap = rows["norm"] / rows["usual_high"]
    # Growth over several steps drags the upper range along, and leaves the median behind.
    climb = rows["known"] & (rows["ratio"] >= factor**3) & (rows["norm"] > rows["record"])
    matters = rows["norm"] >= rows["usual_largest"]
    steady = rows["known"] & (rows["numel"] >= MIN_STEADY_NUMEL)
    floor = rows["usual_largest"] * rows["known"].map({True: factor**-2, False: factor})
    above_noise = rows["norm"] >= floor
    return (matters & ((steady & (leap >= factor)) | climb)) | (above_noise & (leap >= factor**2))


def _spike_finding(history: History, episode: pd.DataFrame) -> Finding:
    start = episode[episode["step"] == episode["step"].min()]
    start = start.sort_values("ratio", ascending=False)
    first = start.iloc[0]
    message = (
        f"The gradient norm of {first['name']} rose to {first['norm']:.3g} at step "
        f"{first['step']}, {first['ratio']:,.0f} times its usual {first['usual']:.3g}."
    )
    others = start.loc[start["name"] != first["name"], "name"]
    if len(others):
        message += f" Those of {listed(others)} rose too."
    return history.finding(
        "high" if episode["high"].any() else "medium", "spike", message, first, "backward",
        cause="An outlier in the batch, or a learning rate that the model cannot take.",
        remedy="Look at that step's batch. Clip the gradients, or lower the learning rate.",
        norm=first["norm"], usual=first["usual"], count=episode["step"].nunique(),
        **history.concerned(start),
    )  # fmt: skip


def vanishing(history: History, factor: float, ignored: Collection[str]) -> list[Finding]:
    """One finding for each stretch of layers, on the layer that gets the least."""
    rows = history.applied[~history.applied["name"].isin(ignored)]
    rows = rows[rows["live"] & rows["complete"] & (rows["ndim"] > 1) & ~rows["bias"]]
    layers = rows.groupby(["optimizer", "order"], as_index=False).agg(
        name=("name", "first"), rank=("rank", "first"), step=("step", "first"),
        norm=("norm", "median"),
    )  # fmt: skip
    return [
        _vanishing_finding(history, stretch, factor)
        for _, model in layers.groupby("optimizer")
        for branch, stretch in model.groupby(_branches(model["norm"]))
        # A later branch may begin at a layer that is quiet by nature, like attention's queries.
        if _vanishes(stretch["norm"].to_numpy(), factor * (10 if branch else 1))
    ]


def _branches(norms: pd.Series) -> np.ndarray:
    branch, peak, branches = 0, 0.0, []
    for norm in norms:
        if norm * NEW_BRANCH < peak:
            branch, peak = branch + 1, 0.0
        peak = max(peak, norm)
        branches.append(branch)
    return np.array(branches)


def _vanishes(norms: np.ndarray, factor: float) -> bool:
    # Use the largest norm so far. Skip connections make that large from the first layer on, so a
    # residual network shows no drops.
    drops = np.sort(np.diff(np.log(np.maximum.accumulate(norms))))
    gradual = (drops >= np.log(MIN_DROP)).sum() >= MIN_DROPS or len(drops) > MANY_LAYERS
    return gradual and drops.sum() >= np.log(factor) and drops[:-2].sum() >= np.log(factor) / 3


def _vanishing_finding(history: History, stretch: pd.DataFrame, factor: float) -> Finding:
    stretch = stretch.loc[: stretch["norm"].idxmax()]
    first, top = stretch.iloc[0], stretch.iloc[-1]
    ratio = top["norm"] / first["norm"]
    message = (
        f"Gradients vanish with depth: over {len(stretch)} layers the norm falls {ratio:.2g} "
        f"times, from {top['norm']:.3g} at {top['name']} to {first['norm']:.3g} at {first['name']}."
    )
    return history.finding(
        "high", "vanishing_gradient", message, first, "backward",
        cause="Each layer shrinks the gradient: saturating activations, or weights that are "
        "initialised too small.",
        remedy="Add skip connections or normalisation, or match the initialisation to the "
        "activation.",
        ratio=ratio, norm=first["norm"],
        **history.concerned(stretch[stretch["norm"] * factor**0.5 <= top["norm"]]),
    )  # fmt: skip
