"""The list of rules, so that a clean verdict says what was checked."""

from probe_runner.plugin import Section, Table
from probe_train_check.verdicts import VERDICTS, Verdict


def sections(verdicts: list[Verdict]) -> list[Section]:
    ordered = sorted(verdicts, key=lambda each: VERDICTS.index(each.verdict))
    rows = [(each.kind, each.verdict, each.reason) for each in ordered]
    purposes = [(each.kind, each.purpose) for each in verdicts]
    return [
        Table("Rules", ("rule", "verdict", "why"), rows, in_terminal=True),
        Table("What each rule asks", ("rule", "passes if"), purposes),
    ]
