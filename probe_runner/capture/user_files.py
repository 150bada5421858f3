"""Tells the user's source files from torch's, Python's and ours. It does not load torch."""

import importlib.util
import os
import re
import sysconfig
from functools import cache

from probe_runner.results.findings import is_installed

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = _PACKAGE + "demo.py"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Inductor writes its code to its cache folder, under the name of a hash.
_GENERATED = re.compile(r"/c[a-z2-7]{51}\.py$")


def is_user_file(file: str) -> bool:
    """Whether a finding may point at this file. A library such as transformers counts too."""
    if file.startswith((_STANDARD_LIBRARY, "<frozen ")) and not is_installed(file):
        return False
    if file.endswith("typing_extensions.py"):  # torch wraps its deprecated functions with it.
        return False
    if _GENERATED.search(file):
        return False
    return not (file.startswith((_torch_folder(), "<eval_with_key>")) or is_own_file(file))


def is_own_file(file: str) -> bool:
    return file.startswith(_PACKAGE) and file != _DEMO


@cache
def _torch_folder() -> str:
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    return os.path.dirname(spec.origin) + os.sep
