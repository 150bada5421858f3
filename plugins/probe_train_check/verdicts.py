"""The tables that a probed process stores for the analysis. It does not load torch."""

from typing import NamedTuple


class Verdict(NamedTuple):
    kind: str
    purpose: str
    verdict: str
    reason: str


# A row for each rule at each review. The last one of a rank counts.
TABLE = "rules"
COLUMNS = dict.fromkeys(Verdict._fields, "str")
FAILED, SKIPPED, PASSED, NOT_APPLICABLE = VERDICTS = "failed", "skipped", "passed", "not applicable"

# What each rank fed its data-parallel model in its first calls. Only the analysis sees all ranks.
INPUTS_TABLE = "rank_inputs"
INPUTS_COLUMNS = {"group": "str", "step": "int", "digest": "str", "file": "str", "line": "int"}
