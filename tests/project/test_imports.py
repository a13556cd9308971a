import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def imports_by_module():
    files = {}
    for path in [*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("tokenizers/**/*.py")]:
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        files[name if name.startswith("pipeline") else f"pipeline.{name}"] = path
    graph = {}
    for module, path in files.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                full = (f"{node.module}.{alias.name}" for alias in node.names)
                names |= {name if name in files else node.module for name in full}
        graph[module] = names & files.keys()
    return graph


def test_there_are_no_import_cycles():
    graph = imports_by_module()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == graph.keys()


def test_imports_follow_the_table_of_folders():
    flow = ["errors", "columns", "plans", "engine", "tokenizers", "sources", "stages", "snapshot"]
    flow += ["planner", "iteration", "training", "the interface", "lingvo", "cli", "__main__"]

    def layer(module):
        folder = f"{module}.__main__".split(".")[1]
        return flow.index(folder if folder in flow else "the interface")

    against = [
        (module, name)
        for module, names in imports_by_module().items()
        for name in names - {"pipeline"}
        if layer(name) > layer(module) and ".rowwise.processes" not in module
    ]
    assert against == []


def test_tokenizers_stand_on_the_column_types_and_the_thread_pool_alone():
    allowed = ("pipeline.tokenizers", "pipeline.columns", "pipeline.errors", "pipeline.engine.pool")
    for module, names in imports_by_module().items():
        if module.startswith("pipeline.tokenizers"):
            assert all(name.startswith(allowed) for name in names), module


def test_no_public_name_imports_a_framework():
    program = "import sys; from pipeline import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    heavy = {"torch", "jax", "tensorflow", "transformers", "pyarrow", "PIL", "fsspec", "dask"}
    assert not heavy & set(loaded)
