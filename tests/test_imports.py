"""The layer contracts, checked on the syntax tree."""

import ast
from pathlib import Path

import pytest

from run_files import PROJECT

LAYERS = {
    "errors": 0,
    "core": 1,
    "storage": 2,
    "simulation": 2,
    "datamodules": 3,
    "models": 4,
    "callbacks": 5,
    "inference": 6,
    "cli": 7,
}
WORKLOADS = {
    "act": ("rehearse.models.act", "rehearse.datamodules.lerobot", "rehearse.datamodules.aloha", "rehearse.simulation"),
    "lanes": ("rehearse.models.lanes", "rehearse.datamodules.lanes"),
    "poetry": ("rehearse.models.poetry", "rehearse.datamodules.poetry"),
    "template": ("rehearse.models.boring", "rehearse.datamodules.boring"),
}
ACT_LIBRARIES = ("lerobot", "gym_aloha", "mujoco")
MAY_IMPORT_ACT = ("rehearse.inference", "rehearse.cli.commands.doctor", "rehearse.cli.commands.inspect")
MAY_USE_LIGHTNING_INTERNALS = ("rehearse.core.lightning_internals", "rehearse.cli.lightning_cli")


def get_workload(module):
    if module.split(".")[0] in ACT_LIBRARIES:
        return "act"
    return next((name for name, prefixes in WORKLOADS.items() if module.startswith(prefixes)), None)


def is_import_allowed(module, imported):
    if get_workload(imported) not in (None, "act" if module in MAY_IMPORT_ACT else get_workload(module)):
        return False
    if imported.startswith("pytorch_lightning") and "._" in imported:
        return module in MAY_USE_LIGHTNING_INTERNALS
    if not imported.startswith("rehearse."):
        return True
    source, target = module.split(".")[1], imported.split(".")[1]
    return source == target or LAYERS[target] < LAYERS[source]


def find_violations(module, source):
    violations = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            violations += [prefix + a.name for a in node.names if not is_import_allowed(module, prefix + a.name)]
        elif isinstance(node, ast.Attribute) and module not in MAY_USE_LIGHTNING_INTERNALS:
            expression = ast.unparse(node)
            if "trainer._" in expression or "trainer.fit_loop" in expression:
                violations.append(expression)
    return violations


def test_source_follows_the_contracts():
    package = PROJECT / "rehearse"
    paths = [path.relative_to(PROJECT) for path in package.rglob("[!_]*.py", recurse_symlinks=True)]
    assert Path("rehearse/models/act/module.py") in paths
    violations = {
        str(path): find_violations(".".join(path.with_suffix("").parts), (PROJECT / path).read_text("utf-8"))
        for path in paths
    }
    assert {path: names for path, names in violations.items() if names} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("rehearse.models.poetry.module", "from rehearse.models import act"),
        ("rehearse.core.files", "def f():\n    import rehearse.storage.lineage"),
        ("rehearse.storage.lineage", "from rehearse.simulation import interface"),
        ("rehearse.callbacks.export", "import lerobot"),
        ("rehearse.callbacks.resume", "trainer._results.reset()"),
    ],
)
def test_violation_is_detected(module, source):
    assert find_violations(module, source)
