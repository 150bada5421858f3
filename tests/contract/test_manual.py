"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest

from probe_runner.cli import main
from support import ROOT

pytestmark = pytest.mark.usefixtures("warm")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    blocks = re.findall(r"^```bash\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("probe-runner ")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda p: p.name)
def test_commands_exit_as_the_page_says(page):
    shutil.copytree(ROOT / "examples", "examples")
    for line in commands(page):
        promised = re.search(r"# exit (\d)", line)
        assert main(shlex.split(line, comments=True)[1:]) == int(promised[1] if promised else 0), (
            line
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
