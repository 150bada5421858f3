"""The page in real headless Chromium."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from markupsafe import Markup

from probe_runner import run_task
from probe_runner.plugin import BarChart, Finding, Heatmap, LineChart, Matrix, Table
from probe_runner.report.page import write_page
from support import probed, write_script

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield chromium
        chromium.close()


@pytest.fixture
def opened(browser):
    """Open a run's page. Any console message, error, dialog or request fails the test."""
    page, trouble = browser.new_page(offline=True), []
    page.set_default_timeout(120_000)

    def open_page(run, sections=()):
        if sections is not None:
            write_page(run, sections)
        address = (run.path / "report.html").as_uri()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda request: request.url == address or trouble.append(request))
        page.goto(address)
        return page

    yield open_page
    page.close()
    assert trouble == []


def shown(page, table, column):
    return page.locator(f"{table} tbody tr:not([hidden]) td:nth-child({column})").all_inner_texts()


def test_search_sorting_and_paging(opened, stored, origin):
    records = [(index, f"Torch.add.{index}.forward", [2], index / 4, b"") for index in range(300)]
    other = replace(origin, message="Another one.", op="log", name=None)
    page = opened(stored([origin, other], records))

    assert len(shown(page, "#records", 3)) == 100
    page.fill("#records input", "FORWARD add.250")
    assert shown(page, "#records", 3) == ["Torch.add.250.forward"]
    assert page.inner_text("#records output") == "1 of 300 rows"
    page.fill("#records input", "")
    page.click("#records .more")
    assert len(shown(page, "#records", 3)) == 300
    page.click("#records th:has-text('norm')")
    assert shown(page, "#records", 5)[:2] == ["74.75", "74.5"]

    page.fill("#findings input", "sqrt")
    assert [text.splitlines()[0] for text in shown(page, "#findings", 2)] == [origin.message]
    page.click("#findings summary")
    assert "Add a small epsilon." in page.inner_text("#findings")


def test_hostile_names_stay_text(opened, stored):
    name = "</svg></script>'\"><script>alert(1)</script><u>"
    details = dict.fromkeys(["source", "cause", "path", "operands", "command", name], name)
    details["stack"] = [[name, name, name]] * 2
    finding = Finding("high", name, name, 0, 0, name, name, name, name, name, 1, details)
    run = stored([finding], [(0, name, [], 0.0, b"")], {name: name}, notes=[name], error=name)
    name = Markup(name)  # Not even a plugin that asks for it gets HTML in.
    sections = [
        Table(name, [name], [[name]], name),
        Matrix(name, [name], [name], [[("fail", name)]], name),
        LineChart(name, {name: ([0], [1])}, name, name, mark=(0, name), caption=name),
        BarChart(name, [name], [1], x_label=name, limits={name: 1}),
        Heatmap(name, [name], [name], [[1]], name, name),
    ]
    page = opened(run, sections)
    assert page.locator("script").count() == 1 and page.locator("u").count() == 0
    for part in ("#first", "#error", "#notes", "#findings", "#modules", "#records"):
        assert name in page.inner_text(part)
    assert page.locator("#results h2").all_inner_texts() == [name] * 5
    assert page.locator("#results svg", has_text=str(name)).count() == 3


def test_layout_and_both_themes(opened, stored, origin):
    label = "B=128 D=128 + backward"
    modules = {"": "Net", "head": "Head", "head.distance": "Distance"}
    page = opened(stored([origin], modules=modules), [BarChart("Bits", [label], [18])])
    left_edge = page.locator("svg").bounding_box()["x"]
    assert page.locator("svg text", has_text=label).bounding_box()["x"] >= left_edge
    assert page.inner_text("#modules p:has(.badge)") == "distance Distance 1 finding"
    hops = [hop.bounding_box() for hop in page.locator("#first .path li").all()]
    assert hops[0]["x"] < hops[1]["x"] < hops[2]["x"]

    def brightness(selector, key):
        color = page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{key}")
        return sum(map(int, color[4:-1].split(","))) / 3

    assert brightness("figure", "backgroundColor") > 200 > 100 > brightness("svg text", "fill")
    page.emulate_media(color_scheme="dark")
    assert brightness("figure", "backgroundColor") < 50 < 150 < brightness("svg text", "fill")
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_a_long_run_keeps_each_modules_extremes_and_says_what_it_holds(opened):
    def train():
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(8)))
        for step in range(40):
            model(torch.full([4], 1e4 if step == 33 else 1.0)).sum().backward()

    run = probed("tensor_check", train, level="L0")
    page = opened(run)
    page.set_viewport_size({"width": 1280, "height": 800})
    held = page.inner_text("#records .held")
    assert f"of {len(run.records):,} rows" in held and "up to rank 0, step " in held
    columns = page.locator("#records th").all_inner_texts()
    norm = columns.index("norm") + 1
    page.click("#records th:has-text('norm')")
    for name in ("Module.0.Linear.forward", "Module.7.Linear.backward"):
        page.fill("#records input", name)
        largest = run.records[run.records["name"].str.startswith(name)]["norm"].max()
        assert shown(page, "#records", norm)[0] == f"{largest:.4g}"
        assert "more are not searched" in page.inner_text("#records output")

    def right_edge(column):
        box = page.locator("#records th").nth(columns.index(column)).bounding_box()
        return box["x"] + box["width"]

    assert right_edge("module") < right_edge("norm") < 1280
    page.eval_on_selector("#records .scroll", "box => box.scrollLeft = 9999")
    assert page.locator("#records tr:not([hidden]) td.name").first.bounding_box()["x"] > 0


def test_sorting_starts_at_the_top_with_blanks_last_and_severities_in_order(opened, stored, origin):
    records = [(0, "a", [2], None if index % 2 else index, b"") for index in range(90)]
    severities = ["critical", "high", "medium", "info"]
    page = opened(stored([replace(origin, severity=each) for each in severities[::-1]], records))
    for first in ("88", "0"):
        page.eval_on_selector("#records .scroll", "box => box.scrollTop = 900")
        page.click("#records th:has-text('norm')")
        assert page.eval_on_selector("#records .scroll", "box => box.scrollTop") == 0
        assert (shown(page, "#records", 5)[0], shown(page, "#records", 5)[45:]) == (
            first,
            [""] * 45,
        )
    page.click("#findings th:has-text('severity')")
    assert shown(page, "#findings", 1) == severities


def test_after_back_the_table_agrees_with_its_search_box(opened, stored):
    page = opened(stored(records=[(0, f"call{index}", [2], 1.0, b"") for index in range(20)]))
    page.fill("#records input", "call17")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("document.querySelector('#records output').value == '1 of 20 rows'")
    assert page.input_value("#records input") == "call17"
    assert shown(page, "#records", 3) == ["call17"]


def test_on_a_phone_nothing_is_cut_off(opened, stored, origin):
    finding = replace(origin, message=" ".join(f"{'w' * size} -Inf" for size in range(1, 30)))
    page = opened(stored([finding], [(0, "a", [], 0.0, b"")], {"": "Net"}, notes=["A note."]))
    page.set_viewport_size({"width": 390, "height": 800})
    page.click("#findings summary")
    for part in page.locator("nav a, #findings td, #findings .advice p").all():
        box = part.bounding_box()
        assert box["x"] + box["width"] <= 390
    pieces = "all => all.map(each => each.getClientRects().length)"
    assert page.locator("#first").get_by_text("-Inf", exact=True).evaluate_all(pieces) == [1] * 29


# Paints the backgrounds from the page's down to the element's, and returns the WCAG contrast.
CONTRAST = """node => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const paint = (color) => {
    pen.fillStyle = color;
    pen.fillRect(0, 0, 1, 1);
    const linear = (x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((x) => linear(x / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const layers = [];
  for (let each = node; each; each = each.parentElement) layers.unshift(getComputedStyle(each));
  const behind = layers.map((style) => paint(style.backgroundColor)).pop();
  const ink = paint(getComputedStyle(node).color);
  return Math.max(ink / behind, behind / ink);
}"""


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_badges_have_enough_contrast(theme, opened, stored, origin):
    findings = [replace(origin, severity=each) for each in ("critical", "high", "medium", "info")]
    outcomes = Matrix("t", ["a"], "abc", [[("pass", ""), ("fail", ""), ("skip", "")]])
    page = opened(stored(findings), [outcomes])
    page.emulate_media(color_scheme=theme)
    contrasts = [each.evaluate(CONTRAST) for each in page.locator(".badge, .outcome").all()]
    assert len(contrasts) == 8 and min(contrasts) >= 4.5


def test_the_top_says_what_was_run_and_a_heatmap_is_a_picture(opened, stored):
    run = stored()
    run.command = ["/env/bin/python", "train.py", "--name", "a b"]
    page = opened(run, [Heatmap("t", ["a", "b"], "xyz", [[1, 2, 3], [4, None, 6]])])
    assert page.inner_text("header #command") == "python train.py --name 'a b'"
    size = """async node => {
      const picture = Object.assign(new Image(), {src: node.getAttribute("href")});
      await picture.decode();
      return [picture.width, picture.height];
    }"""
    assert page.locator("svg image").first.evaluate(size) == [3, 2]


@pytest.mark.usefixtures("warm")
def test_a_failing_op_check_counts_what_failed_and_what_was_skipped(opened):
    script = write_script("""
        from probe_op_check.suite import Suite, Tensor
        def reference(x):
            assert len(x) % 2  # The cases in which it raises are skipped.
            return -x
        right = Suite(candidate=reference, reference=reference, inputs={"x": Tensor("B D")})
        wrong = Suite(candidate=abs, reference=reference, inputs={"x": Tensor("B D")})
    """)
    options = {"suite": str(script), "dtypes": ["float32"], "sharded": False, "speed": False}
    page = opened(run_task("op_check", options=options), None)
    assert "wrong" in page.inner_text("#first")
    assert re.search(r"\d+ of \d+ failed: ", page.locator(".outcome.fail").first.inner_text())
    passing = page.locator(".outcome.pass").all_inner_texts()
    assert any(re.fullmatch(r"✓ \d+ passed, \d+ skipped", text) for text in passing)
