import io
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from probe_runner.plugin import Finding, Table
from probe_runner.report.page import write_page
from probe_runner.report.terminal import print_report, print_table


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def summary(run, sections=()):
        print_report(run, sections)
        return capsys.readouterr().out.strip()

    return summary


def test_the_answer_comes_first_and_the_report_last(stored, origin, printed):
    run = stored([origin], notes=["Workers were not observed."])
    write_page(run, [])
    output = printed(run)
    expected = [
        "some_task: 1 critical finding",
        "Inf came from finite values.",
        "step 3, phase backward, op sqrt, module head.distance",
        " train.py:9",
        "return squares.sqrt()",
        "output.0  f32[4] with 1 Inf",
        "infinite at zero",
        "Add a small epsilon.",
        "sqrt backward -> pow backward -> encoder.weight.grad",
        "Workers were not observed.",
        " outputs/some_task/v001/report.html",
    ]
    assert sorted(expected, key=output.index) == expected


def test_the_rank_is_named_only_when_there_are_several(stored, origin, printed):
    assert "rank 0" not in printed(stored([origin]))
    assert "rank 0" in printed(stored([origin], world_size=2))


def test_a_site_in_a_library_is_followed_by_the_users_own_frame(stored, origin, printed):
    library = "/env/site-packages/lib/model.py"
    origin.details["stack"][:0] = [[library, 5, "norm"], [library, 70, "forward"]]
    output = printed(stored([replace(origin, file=library, line=5)]))
    assert f"{library}:5" in output
    assert "train.py:9 in forward" in output


@pytest.mark.parametrize("status", ["failed", "interrupted"])
def test_an_unfinished_run_is_no_all_clear(stored, origin, printed, status):
    output = printed(stored(status=status, error="It was killed.\n" + "frame\n" * 99 + "The end"))
    assert output.startswith(f"some_task: {status.capitalize()}: this is not an all-clear")
    assert "It was killed." in output and "The end" in output
    assert status.capitalize() in printed(stored([origin], status=status)).splitlines()[0]


def test_a_flood_fits_on_one_screen(stored, origin, printed):
    origin.details["path"] *= 100
    origin.details["operands"] = origin.details["operands"][:1] * 50 + origin.details["operands"]
    table = Table("Calls", ["name", "count"], [["x" * 200, 1]] * 500, in_terminal=True)
    run = stored([replace(origin, message="word " * 999)] * 500, notes=["long note " * 99] * 50)
    output = printed(run, [table])
    assert len(output.splitlines()) <= 35
    assert max(map(len, output.splitlines())) <= 80
    assert "with 1 Inf" in output and "more in the report" in output and "more notes" in output


def test_paths_and_commands_are_never_broken(stored, origin, printed):
    file = "/a folder" * 20 + "/train.py"
    origin.details["command"] = command = "probe-runner task=x" + " key=value" * 20
    advice = f"probe-runner --report '{file}'"
    output = printed(stored([replace(origin, file=file)], notes=[f"Make one with: {advice}"]))
    assert f"{file}:9" in output and command in output and advice in output


def test_users_text_is_no_markup_and_no_control_code(stored, printed):
    name = "[/bold]:smile:<script>\x1b[2J\x07\u202e"
    details = dict.fromkeys(["source", "cause", "path", "operands", "command"], name)
    finding = Finding("high", name, name, op=name, module=name, file=name, details=details)
    table = Table(name, [name], [[name]], in_terminal=True)
    output = printed(stored([finding] * 2, notes=[name], summary=name, error=name), [table])
    assert output.count("[/bold]:smile:<script>") >= 15
    assert output.replace("\n", "").isprintable()


def test_only_tables_that_ask_for_it_are_printed(stored, printed):
    broken = Table("Broken", ["a"], [[1, 2]], in_terminal=True)
    wanted = Table("Wanted", ["a"], [[1 / 3]], in_terminal=True)
    output = printed(stored(), [broken, Table("Unwanted", ["a"], [[1]]), wanted])
    assert "Wanted" in output and "0.3333" in output and "Unwanted" not in output


def test_print_table_keeps_every_row_and_whole_paths(capsys):
    print_table(Table("Sweep", ["job", "folder"], [[n, f"{'a/' * 99}{n}"] for n in range(60)]))
    output = capsys.readouterr().out
    assert all(f"{'a/' * 99}{n}\n" in output for n in range(60))


def test_an_ascii_stdout(stored, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    print_report(stored([Finding("high", "k", "层")]), [Table("t", ["a"], [[1]], "", True)])
    assert rb"\u5c42" in sys.stdout.buffer.getvalue()


def test_a_closed_pipe_changes_no_exit_code(stored):
    reader, writer = os.pipe()
    os.close(reader)
    code = (
        "from probe_runner import load_run; from probe_runner.report.terminal import print_report;"
        f"print_report(load_run({str(stored().path)!r}), [])"
    )
    done = subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_earlier_causes_are_on_the_screen_and_the_page_as_text(stored, origin, printed):
    hop = {"file": "ema.py", "line": 17, "step": 3, "op": "add", "message": "It <b>grew[/b]."}
    origin.details["upstream"] = [hop, "not a hop"]
    run = stored([origin])
    assert "upstream ema.py:17, step 3\n         It <b>grew[/b]." in printed(run)
    write_page(run, ())
    assert "It &lt;b&gt;grew[/b]." in (run.path / "report.html").read_text()
