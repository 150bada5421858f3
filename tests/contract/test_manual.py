"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest

from probe_runner.cli import main
from support import ROOT

pytestmark = pytest.mark.usefixtures("warm")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(language, block):
    lines = block.replace("\\\n", " ").splitlines() if language == "bash" else []
    return [line for line in lines if line.startswith("probe-runner ")]


def comparable(text):
    """Without line breaks, the folders of source files, and digits that depend on the machine."""
    text = re.sub(r"\S*/(?=\w+\.py:)", "", text)
    return " ".join(re.sub(r"\d\.\d+(e-?\d+)?", "#", text).split())


WITH_COMMANDS = [page for page in PAGES if any(commands(*each) for each in blocks(page))]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_commands_exit_and_print_as_the_page_says(page, capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    shutil.copytree(ROOT / "examples", "examples")
    printed = ""
    for language, block in blocks(page):
        for line in commands(language, block):
            promised = re.search(r"# exit (\d)", line)
            code = main(shlex.split(line, comments=True)[1:])
            output = comparable(capfd.readouterr().out)
            assert code == int(promised[1] if promised else 0), line
            verdict = r"\d \w+ finding" if code else "Clean|medium finding"
            assert re.search("fail_on" if re.search("--(cfg|help)", line) else verdict, output), (
                line
            )
            printed += f" {output}"
        if language == "text" and re.match(r"\w+: ", block):
            for part in block.split("..."):
                assert comparable(part) in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
