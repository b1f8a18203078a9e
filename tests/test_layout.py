"""The packages import each other in the one direction that docs/contributing.md gives."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import d2_syncbn

PACKAGE = Path(d2_syncbn.__file__).parent
ORDER = "core launcher trust data modeling evaluation recipe engine emulator cli".split()  # noqa: SIM905


def test_no_import_points_upward():
    upward = []
    for level, name in enumerate(ORDER):
        for path in (PACKAGE / name).rglob("*.py"):
            package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level:
                    target = resolve_name("." * node.level + (node.module or ""), package)
                    if target.split(".")[1:2] in [[higher] for higher in ORDER[level + 1 :]]:
                        upward.append((path.name, target))
    assert upward == []


def test_the_changelog_begins_with_this_version():
    printed = subprocess.check_output([sys.executable, "-m", "d2_syncbn", "--version"], text=True)
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    assert changelog.split("## ")[1].startswith(printed.split()[1])
