"""Puts what was found in one step into words."""

import math
from typing import Any

from probe_compare.inputs.saved_tensors import SavedTensors
from probe_compare.options import NAMES
from probe_compare.tensors.align import Match
from probe_compare.tensors.measure import MASK, NONFINITE, SHAPE, Measures
from probe_compare.tensors.suspects import Suspect
from probe_compare.tensors.traits import Traits
from probe_runner.plugin import Finding, site_details

_SAME_INPUTS = "Give both runs the same seed (seed=0) and the same data order."


class Explainer:
    def __init__(
        self, measures: Measures, rank: int, saved: SavedTensors | None, exact: bool
    ) -> None:
        self.measures, self.alignment = measures, measures.alignment
        self.rank, self.saved, self.exact = rank, saved, exact
        self.traits = Traits(measures)

    def cause(self, suspect: Suspect) -> Finding:
        if suspect.route == "data":
            return self._data(suspect)
        if dropout := self._dropout(suspect):
            return dropout
        shown_by = self.alignment.match_of(suspect.row)
        kind = "first_difference" if self.exact else "introduced"
        finding = self._finding("high", kind, self._introduced(suspect), suspect.row, suspect.place)
        is_lone_module = suspect.place.call.kind == "module" and suspect.place.b is None
        if is_lone_module or suspect.route == "own code" and shown_by is not suspect.place:
            # The call of the child is the nearest known line in the parent's code.
            self._locate(finding, shown_by)
        finding.details |= {"inherited_error": suspect.inherited, "tolerance": suspect.allowed}
        finding.details.setdefault("cause", self._likely_cause(suspect))
        if suspect.place.call.kind == "module":
            finding.details["remedy"] = "To name the operation, record both runs at level=mix."
        return finding

    def cleared(self, suspect: Suspect) -> Finding:
        message = (
            f"{self._tensor(suspect.row)} {self._differs(suspect.row)}, but no later result "
            "does: the two sides seem to reach the same values by different ways."
        )
        return self._finding("info", "reconverged", message, suspect.row)

    def harmless(self, suspect: Suspect) -> Finding:
        message = (
            f"{self._tensor(suspect.row)} {self._differs(suspect.row)}, but no output, loss, "
            "gradient or update does beyond rounding."
        )
        return self._finding("info", "harmless", message, suspect.row)

    def amplified(self, row: int) -> Finding:
        message = (
            f"{self._tensor(row)} {self._differs(row)}. Rounding explains it, magnified by "
            "cancellation or by near-ties that went the other way."
        )
        return self._finding("info", "amplified", message, row)

    def first_bit(self, row: int) -> Finding:
        message = f"The first bits that differ: {self._tensor(row)} {self._differs(row)}."
        return self._finding("high", "first_difference", message, row)

    def reshaped(self, row: int) -> Finding:
        a, b = map(list, self.measures.shapes_of(row))
        message = (
            f"{self._tensor(row)} has shape {a} in the baseline and {b} in the candidate. "
            "The values agree, but what follows may broadcast or index them otherwise."
        )
        return self._finding("info", "shape", message, row)

    def _data(self, suspect: Suspect) -> Finding:
        row = suspect.row
        message = f"The input data differs: {self._tensor(row)} {self._differs(row)}."
        finding = self._finding("high", "input_data", message, row, suspect.place)
        finding.details["remedy"] = _SAME_INPUTS
        if not self.alignment.is_output[row] and row > self.alignment.model_start + 8:
            finding.details["cause"] = (
                "No recorded call made this tensor: it is data, a buffer, or comes from code "
                "that the level or the filters left out."
            )
        return finding

    def _dropout(self, suspect: Suspect) -> Finding | None:
        """The `random` finding, if the runs only drew different masks at the same rate."""
        drawn = [each for each in suspect.chain or [suspect.place] if self.traits.drops(each)]
        drawn = [each for each in drawn if self._changes_values(each)]
        if self.exact or not drawn or suspect.place.call.phase != "forward":
            return None
        a, b = self.alignment.at(suspect.row, "num_zero")
        if not suspect.chain and abs(a - b) > 5 * math.sqrt(a + b):
            return None
        if suspect.chain and (
            len(suspect.chain) == 1 or self.measures.size_gap[suspect.row] > 0.03
        ):
            return None
        message = (
            f"{drawn[0].call.name} drew other random numbers in the two runs, so nothing after it "
            "can be compared closely."
        )
        finding = self._finding("medium", "random", message, suspect.row, drawn[0])
        finding.details["remedy"] = "Set one seed (seed=0), or turn dropout off in both runs."
        return finding

    def _changes_values(self, match: Match) -> bool:
        if not match.inputs or not match.outputs:
            return bool(match.outputs)
        return self.alignment.at(match.inputs.start, "hash") != self.alignment.at(
            match.outputs.start, "hash"
        )

    def _introduced(self, suspect: Suspect) -> str:
        row, call = suspect.row, suspect.place.call
        where = _module(self._module_of(suspect.place))
        effect = f"{self._tensor(row)} {self._differs(row)}"
        before = (
            f"agree to {suspect.inherited:.1g}" if suspect.inherited > 1e-20 else "are identical"
        )
        if call.only_moves and self.measures.transposed[suspect.place.inputs].any():
            before = "have their axes in another order"
        elif self.measures.has_reordered_weight(suspect.place):
            before = "agree, with a weight's values in another order"
        if suspect.route == "unpartnered":
            return f"The runs part in {where}, where they run different operations: {effect}."
        if suspect.route == "own code":
            return f"The runs part in the own code of {where}, between its children: {effect}."
        if suspect.route == "unseen":
            return f"The runs part {_unseen(suspect.place)}: {effect}."
        slot = self.alignment.either_at(row, "slot")
        within = "" if call.kind == "module" else f" in {where}"
        contrast = f"its inputs {before}, but {slot} {self._differs(row)}"
        return f"The runs part at {call.name}{within}: {contrast}."

    def _likely_cause(self, suspect: Suspect) -> str:
        if suspect.chain:
            ran = {side: [m.call.op for m in suspect.chain if _side(m) == side] for side in NAMES}
            lone = [
                f"Only the {side} runs {', '.join(ran[side][-12:])}." for side in NAMES if ran[side]
            ]
            return (
                " ".join(lone) or "Only one run passes a gradient back here: look for a detach()."
            )
        if self.exact:
            return "A nondeterministic kernel, or another number of threads, library or device."
        if suspect.route == "unseen":
            return "Another loss, other targets, or another tensor passed in."
        if suspect.place.call.is_backward:
            return "Another backward formula, or a path that one run detaches."
        return "Another formula, argument, buffer or mode (train or eval), or another kernel."

    def _differs(self, row: int) -> str:
        basis, error = self.measures.basis[row], self.measures.error[row]
        if basis == SHAPE:
            a, b = map(list, self.measures.shapes_of(row))
            return f"has shape {a} in the baseline and {b} in the candidate"
        if basis == NONFINITE:
            a, b = (
                nan + inf
                for nan, inf in zip(
                    *(self.alignment.at(row, k) for k in ("num_nan", "num_inf")), strict=True
                )
            )
            if self.saved is None:
                return f"holds NaN or Inf only in the {NAMES[bool(b)]}"
            return f"holds other NaN or Inf values ({a} in the baseline, {b} in the candidate)"
        if basis == MASK:
            return "masks another number of values"
        return f"differs by {error:.2g} (relative)" if error > 1e-20 else "differs in its last bits"

    def _tensor(self, row: int) -> str:
        return (
            f"{self.alignment.either_at(row, 'slot')} of {self.alignment.match_of(row).call.name}"
        )

    def _finding(
        self, severity: str, kind: str, message: str, row: int, place: Match | None = None
    ) -> Finding:
        place = place or self.alignment.match_of(row)
        call, step = place.call, self.alignment.b if place.b else self.alignment.a
        finding = Finding(
            severity, kind, message, self.rank, step.number, call.phase, call.name,
            step.columns["op"][call.inputs.start], self._module_of(place),
            details=self._details(row),
        )  # fmt: skip
        if place.a and place.a.name != call.name:
            finding.details["baseline_name"] = place.a.name
        self._locate(finding, place)
        return finding

    def _module_of(self, match: Match) -> str | None:
        """A path that the candidate has."""
        return match.call.module if match.b else self.alignment.home(match.call)

    def _locate(self, finding: Finding, match: Match) -> None:
        file, line = match.call.site
        finding.file, finding.line = file, line or None
        finding.details |= site_details(file, finding.line)

    def _details(self, row: int) -> dict[str, Any]:
        measures = self.measures
        numbers = {
            "error": measures.error,
            "cosine": measures.cosine,
            "largest_error": measures.largest_error,
        }
        details: dict[str, Any] = {
            key: float(values[row])
            for key, values in numbers.items()
            if not math.isnan(values[row])
        }
        details |= {"slot": self.alignment.either_at(row, "slot"), "basis": measures.basis[row]}
        details["operands"] = [
            {"slot": side, "summary": self._summary(row, index), "bad": False}
            for index, side in enumerate(NAMES)
            if self.alignment.at(row, "dtype")[index]
        ]
        references = self.alignment.at(row, "saved")
        if self.exact and self.saved and all(references):
            details |= self.saved.first_difference(*references)
        return details

    def _summary(self, row: int, side: int) -> str:
        def value(key: str) -> Any:
            return self.alignment.at(row, key)[side]

        known = (key for key in ("min", "max", "mean", "norm") if not math.isnan(value(key)))
        words = [f"{key}={value(key):.6g}" for key in known]
        counts = {"NaN": value("num_nan"), "Inf": value("num_inf")}
        words += [f"{label}={count}!" for label, count in counts.items() if count]
        return " ".join([f"{value('dtype')}{list(value('shape'))}", *words])


def _side(match: Match) -> str:
    return "both" if match.paired else NAMES[match.b is not None]


def _module(path: str | None) -> str:
    if path is None:
        return "code outside any module"
    return path or "the outermost module"


def _unseen(match: Match) -> str:
    if match.call.kind == "module":
        return "outside the model, in the loss or its targets"
    return f"in what {match.call.name} is given, in {_module(match.call.module)}"
