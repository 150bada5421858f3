"""Config files as people save them."""

from pathlib import Path

import pytest

from probe_runner.cli import main

PRESET = "task: offline\nlevel: l0\nargs: [1.10, 007, no, null, 1e-3, 数据]\nsteps: 010\n"


def save(text, name="config.yaml", encoding="utf-8"):
    path = Path("presets", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return "--config-dir", "presets", "--config-name", name


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_preset_needs_only_its_own_keys(composed, encoding, newline):
    job = composed(*save(PRESET.replace("\n", newline), encoding=encoding), "seed=1")
    assert (job["task"]["name"], job["level"], job["seed"]) == ("offline", "L0", 1)
    assert job["args"] == ["1.10", "007", "no", "null", "1e-3", "数据"]
    assert job["steps"] == ["010"]


@pytest.mark.parametrize(
    "text",
    [
        "task: {name: offline, rate: 1e-3}",
        "task: offline\ntask.rate: 1e-3",
        "defaults: [{task: offline}, _self_]\ntask: {rate: 1e-3}",
        "defaults: [probe_runner, {override task: offline}, _self_]\ntask: {rate: 1e-3}",
    ],
)
def test_ways_to_choose_a_task(composed, text):
    task = composed(*save(text, "mine.yml"))["task"]
    assert (task["name"], task["rate"]) == ("offline", 0.001)


def test_the_command_line_wins(composed):
    job = composed(*save(PRESET), "task=stopper", "level=L2")
    assert (job["task"], job["level"]) == ({"name": "stopper", "at": -1}, "L2")


@pytest.mark.parametrize("header", ["", "\ufeff# @package _global_\r\n"])
def test_a_group_of_presets(composed, header):
    save(f"{header}task: offline\nlevel: L2", "preset/quick.yaml")
    job = composed("--config-dir", "presets", "+preset=quick")
    assert (job["task"]["name"], job["level"]) == ("offline", "L2")


@pytest.mark.parametrize(("name", "text"), [("mine", "defaults: [offline]\n"), ("offline", "")])
def test_a_tasks_options_in_a_file(composed, name, text):
    save(text + "text: 1.10", f"task/{name}.yaml")
    task = composed("--config-dir", "presets", f"task={name}")["task"]
    assert (task["name"], task["text"], task["rate"]) == ("offline", "1.10", 0.5)


def test_a_jobs_own_config_is_a_preset(composed):
    words = ["task=offline", r"task.text='\${HOME}'", "steps=[0,10-12]"]
    assert main(words) == 0
    stored = Path("outputs/offline/v001")
    assert main(["--config-dir", str(stored), "--config-name", "config"]) == 0
    assert (stored / "job.json").read_text() == Path("outputs/offline/v002/job.json").read_text()
    assert '"${HOME}"' in (stored / "job.json").read_text()


def doubling(line):
    return "".join(line.format(new=number + 1, old=number) for number in range(40))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("levl: L1", "Did you mean level?"),
        ("level: L1\nlevel: L2", "line 2: level is set twice"),
        ("task:\n\tname: offline", "not tabs"),
        ("include: [*add*]", "quotes"),
        ("level=L1", "holds no keys"),
        ("level: !!python/name:os.getcwd ''", "not valid YAML"),
        ("defaults: [config]", "itself"),
        ("#" * 70_000, "64 KiB"),
        ("args: " + "[" * 5000 + "]" * 5000, "16 levels"),
        ("a0: &a0 [x]\n" + doubling("a{new}: &a{new} [*a{old}, *a{old}]\n"), "2000"),
        ("args: &a [*a]", "2000"),
        ("args:\n- x\n" + doubling("- ${{args.{old}}}${{args.{old}}}\n"), "to resolve"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_preset_is_refused_with_its_cause(refused, text, said):
    assert said in refused(*save(text))


def test_an_unknown_encoding_is_named(refused):
    assert "line 2: this is not UTF-8" in refused(*save("seed: 1\n# 数据", encoding="gbk"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_headers_and_line_numbers_survive_a_byte_order_mark(composed, refused, encoding, newline):
    def saved(*lines):
        return save("\ufeff" + newline.join(lines), encoding=encoding)

    job = composed(*saved("# @package task", "text: |-", "  数据", "  1.10"), "task=offline")
    assert job["task"]["text"] == "数据\n1.10"
    message = refused(*saved("seed: 1", "task:", "\tname: offline"))
    assert "config.yaml, line 3" in message and "not tabs" in message


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32"])
def test_a_wide_encoding_that_yaml_cannot_tell_is_refused(refused, encoding):
    assert "save the file as UTF-8" in refused(*save("seed: 1", encoding=encoding))
