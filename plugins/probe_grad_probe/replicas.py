"""Finds ranks whose gradients or weights should agree and do not."""

import numpy as np
import pandas as pd

from probe_grad_probe.history import MOMENT, SERIES, History
from probe_grad_probe.tables import MANUAL
from probe_runner.plugin import Finding, Patterns, listed, spans

GROUP = ["name", "group"]
# Ranks that each compute the same gradient may round differently.
ROUNDING = 1e-5

_ADVICE = {
    "weights": (
        "The ranks began with different weights, or one changed them by itself: another learning "
        "rate, a step that only it took or skipped, or a checkpoint that only it loaded.",
        "Broadcast the weights once, and update them in the same way on every rank.",
    ),
    "gradients": (
        "They were not reduced (no_sync, a call that bypasses the DDP wrapper, a missing "
        "all_reduce), or one rank changed them afterwards.",
        "Reduce them before each step. If they are meant to differ, list them in task.rank_local.",
    ),
}


class Replicas:
    """Which ranks hold copies of each parameter, and where the copies first differ.

    DDP and DTensor say which ranks those are. For a plain tensor, ranks count as replicas if they
    share their first gradient or their first weights.
    """

    def __init__(self, history: History, rank_local: Patterns) -> None:
        self._history = history
        # Under DDP's join(), a rank sits out some steps, so later ones are numbered differently.
        self.uneven = (
            history.all_finished and history.local.groupby("rank")["step"].max().nunique() > 1
        )
        rows = history.local.merge(history.watched[[*SERIES, "sharing", "twin"]], on=SERIES)
        local = [name for name in rows["name"].unique() if rank_local.matches(name)]
        rows = rows[~rows["name"].isin(local)]
        self._rows = rows.merge(self._groups(rows), on=SERIES)
        copies = self._rows.groupby(GROUP)["rank"].transform("nunique")
        self._rows = self._rows[copies > 1]
        plain = rows.loc[rows["sharing"] == "plain", "name"].drop_duplicates()
        self.unpaired = list(plain[~plain.isin(self._rows["name"].unique())])
        self.averaged = _averaged(self._rows)

    def _groups(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A `group` for each rank and name, and whether it is only `guessed` from the weights."""
        start = rows.drop_duplicates(SERIES).set_index(SERIES)
        # A constant gradient, like the last bias's under a summed loss, is equal on unrelated
        # ranks too, so it cannot show which ranks are replicas.
        flowing = rows[~rows["skipped"] & (rows["min"] < rows["max"])]
        start["hash"] = flowing.drop_duplicates(SERIES).set_index(SERIES)["hash"]
        start = start.reset_index()
        plain = start[start["sharing"] == "plain"]
        same_gradient = plain.groupby(["name", "hash"])["rank"].transform("size") > 1
        same_weights = plain.groupby(["name", "weight_hash"])["rank"].transform("size") > 1
        # Shards and experts all start with the same zeros or ones, which alone proves nothing.
        constant = plain["weight_constant"]
        same_weights &= ~constant | bool(same_weights[~constant].all())
        same_weights &= ~plain["name"].str.contains("expert", case=False)
        # If each rank shares its gradient with another, equal gradients define the groups.
        by_gradient = same_gradient.groupby(plain["name"]).transform("all")
        by_gradient |= same_gradient & ~same_weights
        groups = plain["hash"].where(by_gradient, plain["weight_hash"].where(same_weights))
        start["group"] = start["twin"].astype(str).where(start["twin"].notna(), groups)
        start["guessed"] = start.index.isin(plain.index[~by_gradient])
        return start.loc[start["group"].notna(), [*SERIES, "group", "guessed"]]

    def findings(self) -> list[Finding]:
        """One finding for each step at which further parameters begin to differ between ranks."""
        rows = self._rows[~self._rows["name"].isin(self.averaged)]
        # A gradient that is applied by hand may have been read before it was reduced.
        gradients = rows[~rows["skipped"] & ~rows["partial"] & (rows["optimizer"] != MANUAL)]
        # The weights are read before the update, so within a step they come first.
        apart = pd.concat([_apart(rows, "weights"), _apart(gradients, "gradients")])
        apart = apart.sort_values(MOMENT, kind="stable").drop_duplicates("name")
        if apart.empty:
            return []
        apart["severity"] = self._severities(apart)
        apart["order"] = apart["name"].map(self._history.layers["order"])
        high = apart[apart["severity"] == "high"]
        if len(high):  # One parameter that differs soon moves all that are computed from it.
            apart = apart[apart["step"] <= high["step"].min()]
        groups = apart.sort_values("order").groupby([*MOMENT, "what", "severity"], sort=False)
        found = [self._finding(group) for _, group in groups]
        return sorted(found, key=lambda each: (each.step, each.kind != "replica_weights"))

    def _severities(self, apart: pd.DataFrame) -> np.ndarray:
        beside_ddp = apart["guessed"] & (self._history.watched["sharing"] == "ddp").any()
        rounding = (apart["sharing"] != "ddp") & (apart["spread"] < ROUNDING)
        return np.where(beside_ddp | rounding | self.uneven, "medium", "high")

    def _finding(self, apart: pd.DataFrame) -> Finding:
        first = apart.iloc[0].copy()
        keys = [*GROUP, *MOMENT]
        copies = self._rows[(self._rows[keys] == first[keys]).all(axis=1)]
        digest, norm = _columns(first["what"])
        camps = [camp for _, camp in copies.groupby(digest, sort=False, dropna=False)]
        most, *rest = sorted(camps, key=len, reverse=True)
        odd = pd.concat(rest)
        first["rank"] = odd["rank"].min()
        message = (
            f"The {first['what']} of {listed(apart['name'])} differ between replicas at step "
            f"{first['step']}: rank {spans(odd['rank'])} against rank {spans(most['rank'])} (norm "
            f"{odd[norm].iloc[0]:.6g} against {most[norm].iloc[0]:.6g})."
        )
        if first["guessed"]:
            message += " They count as replicas because they began with the same weights."
        cause, remedy = _ADVICE[first["what"]]
        return self._history.finding(
            first["severity"], f"replica_{first['what']}", message, first, "optimizer",
            cause=cause, remedy=remedy, ranks=spans(odd["rank"]), **self._history.concerned(apart),
        )  # fmt: skip


def _averaged(rows: pd.DataFrame) -> list[str]:
    """The parameters whose replicas part and are joined again and again, as in local SGD."""
    moments = rows.groupby([*GROUP, *MOMENT]).agg(
        weights=("weight_hash", "nunique"), gradients=("hash", "nunique"),
        value=("weight_hash", "first"), skipped=("skipped", "any"),
    )  # fmt: skip
    moments["parts"] = (moments["weights"] > 1) | (moments["gradients"] > 1) & ~moments["skipped"]
    moments = moments[moments.groupby(GROUP)["parts"].cummax()]
    rejoins = pd.Series({key: _rejoins(series) for key, series in moments.groupby(GROUP)})
    return [] if rejoins.empty else list(rejoins.groupby(level=0).all().loc[lambda x: x].index)


def _rejoins(moments: pd.DataFrame) -> bool:
    """`moments` begin where the replicas part. Weights that have not moved yet prove nothing."""
    joined = np.flatnonzero(
        (moments["weights"] == 1) & (moments["value"] != moments["value"].iloc[0])
    )
    return len(joined) > 0 and len(moments) - 1 - joined[-1] <= np.diff([-1, *joined]).max() * 2


def _columns(what: str) -> tuple[str, str]:
    return ("weight_hash", "weight_norm") if what == "weights" else ("hash", "norm")


def _apart(rows: pd.DataFrame, what: str) -> pd.DataFrame:
    """One row for each parameter and step at which a group's hashes differ."""
    digest, norm = _columns(what)
    groups = rows.groupby([*GROUP, *MOMENT], sort=False)
    rows = rows[groups[digest].transform("nunique", dropna=False) > 1]
    figures = [norm] if what == "weights" else [norm, "min", "max"]
    groups = rows.groupby([*GROUP, *MOMENT], sort=False)[figures]
    spread = (groups.transform("max") - groups.transform("min")).max(axis=1) / rows[norm]
    # A rank without a gradient, or with NaN, has no norm to be close to.
    spread = spread.where((groups.transform("count")[norm] > 1) & (what == "gradients"))
    return rows.assign(what=what, spread=spread).drop_duplicates([*GROUP, *MOMENT])
