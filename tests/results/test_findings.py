from probe_runner.plugin import Finding, merge_by_site


def found(kind="nan", line=3, rank=0, step=0, phase="forward", **details):
    where = {"file": "train.py", "line": line, "op": "log", "phase": phase}
    return Finding("high", kind, "It broke.", rank, step, details=details, **where)


def test_findings_at_one_site_become_the_first_with_a_total():
    given = [found(rank=2, count=4), found(line=4), found(step=9), found(kind="inf")]
    merged = merge_by_site(given)
    assert [(each.kind, each.line) for each in merged] == [("nan", 3), ("nan", 4), ("inf", 3)]
    assert (merged[0].rank, merged[0].details) == (2, {"count": 5, "ranks": [0, 2]})
    assert given[0].details == {"count": 4}


def test_a_key_replaces_the_kind_and_site():
    assert len(merge_by_site([found(), found(kind="inf")], key=lambda each: each.site)) == 1


def test_moments_go_by_step_and_then_by_phase():
    in_order = [
        found(phase="data"),
        found(phase="backward"),
        found(phase="optimizer"),
        found(step=1),
    ]
    backwards = in_order[::-1]
    assert sorted(backwards, key=lambda each: each.moment) == in_order
