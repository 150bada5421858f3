"""Who may import whom."""

import ast
import graphlib
import re

import pytest

from support import ROOT

PUBLIC = {"probe_runner", "probe_runner.plugin", "probe_runner.observing"}
PLUGINS = sorted((ROOT / "plugins").glob("probe_*"))
CORE = ROOT / "probe_runner"

# From low to high. The other files at the top of the core are the public modules, above these.
LAYERS = (
    "errors progress config results ops tensors store capture replay taping report job attach "
    "launch compose cli"
)


def imports(folder):
    found = set()
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                found.add(node.module)
    return found


def foreign(folder):
    ours = {name for name in imports(folder) if name.startswith("probe_")}
    return {name for name in ours if name.partition(".")[0] != folder.name}


def imports_at_run_time(node):
    """Every dotted name that a file imports, in functions too, unless only for annotations."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_at_run_time(child)


def import_graph(package):
    """Each module of the package, with the modules of the package that it imports."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {}
    for module, path in paths.items():
        names = imports_at_run_time(ast.parse(path.read_text()))
        graph[module] = {x if x in paths else x.rpartition(".")[0] for x in names} & set(paths)
    return graph


def height(module):
    layers, name = LAYERS.split(), f"{module}.".split(".")[1]
    return layers.index(name) if name in layers else len(layers)


def test_the_cores_packages_import_only_downwards():
    packages = {path.parent.name for path in CORE.glob("*/__init__.py")}
    assert packages | {"errors", "progress"} == set(LAYERS.split())
    graph = import_graph(CORE)
    assert "probe_runner.store.files" in graph["probe_runner.job.verdict"]
    arrows = [(module, used) for module in graph for used in graph[module]]
    assert [(module, used) for module, used in arrows if height(used) > height(module)] == []


@pytest.mark.parametrize("package", [CORE, *PLUGINS], ids=lambda path: path.name)
def test_no_modules_import_each_other_in_a_circle(package):
    try:
        graphlib.TopologicalSorter(import_graph(package)).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def test_the_architecture_page_lists_the_layers_and_every_patch_of_torch():
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page, re.MULTILINE) == LAYERS.split()
    source = "".join(path.read_text() for path in CORE.rglob("*.py"))
    patched = re.findall(r'\bwrap\(\s*[\w.]+,\s*[\w.]+,\s*"(\w+)"', source)
    assert len(patched) >= 10
    assert [name for name in patched if f".{name}`" not in page] == []


def test_the_core_imports_no_task():
    assert foreign(ROOT / "probe_runner") == set()


@pytest.mark.parametrize("plugin", PLUGINS, ids=lambda path: path.name)
def test_a_task_uses_only_what_a_strangers_plugin_may(plugin):
    assert foreign(plugin) <= PUBLIC
    assert not [name for name in imports(plugin) if name.startswith("torch._")]
    assert {"options.py", "analyze.py", "sections.py"} <= {path.name for path in plugin.iterdir()}
