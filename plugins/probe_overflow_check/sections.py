"""overflow_check's tables. The path from origin to sink is drawn from the finding itself."""

from pathlib import Path

from probe_runner.plugin import Finding, Section, Table


def sections(findings: list[Finding]) -> list[Section]:
    rows = [
        (
            f"{Path(each.file or '').name}:{each.line}",
            each.op,
            each.phase,
            each.step,
            each.details["count"],
            each.details.get("absorbed_by", ""),
        )
        for each in findings
        if each.kind == "absorbed"
    ]
    columns = ("Site", "Op", "Phase", "First step", "Times", "Absorbed by")
    absorbed = [Table("Non-finite values that reached no sink", columns, rows)] if rows else []
    return _headroom(findings) + absorbed


def _headroom(findings: list[Finding]) -> list[Section]:
    harmful = [each for each in findings if each.reaches("high")]
    rows = [
        (row["module"] or "(the model)", row["largest"], row["headroom"])
        for each in harmful
        for row in each.details.get("keep_in_float32", ())
    ]
    columns = ("Module", "Largest true value", "Headroom in float16")
    return [Table("Modules to keep in float32", columns, rows)] if rows else []
