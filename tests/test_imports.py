"""Imports point one way: every package may import core, and none imports another."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent


def foreign_imports(package):
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in [x.name for x in node.names] if isinstance(node, ast.Import) else [node.module or ""]:
                    if name.startswith("taskzoo_") and name.partition(".")[0] != package.name:
                        yield f"{path.name}:{node.lineno} imports {name}"


def test_no_package_imports_any_but_core():
    packages = [x for part in ("core", "plugins", "export", "serving") for x in (ROOT / part).glob("taskzoo*")]
    assert len(packages) >= 9
    assert {x.name: found for x in packages if (found := list(foreign_imports(x)))} == {}


def test_an_import_inside_a_function_is_found(tmp_path):
    (tmp_path / "a.py").write_text("def f():\n    from taskzoo_ner.tags import x\n    import taskzoo\n")
    assert list(foreign_imports(tmp_path)) == ["a.py:2 imports taskzoo_ner.tags"]
