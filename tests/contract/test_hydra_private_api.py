"""Hydra's private API is used in one module, so that a new Hydra means checking one file."""

import re

from support import ROOT

PRIVATE = re.compile(r"hydra\._internal|from hydra import .*\b_internal|\._get_header_dict")


def test_one_module_uses_hydras_private_api():
    paths = [*(ROOT / "probe_runner").rglob("*.py"), *(ROOT / "plugins").rglob("*.py")]
    users = [path for path in paths if PRIVATE.search(path.read_text(encoding="utf-8"))]
    assert users == [ROOT / "probe_runner" / "compose" / "hydra_private.py"]
