"""What CONTRIBUTING.md says of the source."""

import ast
import re

from tests.e2e.project import ROOT

SOURCE = [
    path
    for folder in ("orchestrator", "hydra_plugins", "benchmarks")
    for path in sorted((ROOT / folder).rglob("*.py"))
]


def test_every_module_and_public_class_says_what_it_is_for():
    silent = [
        f"{path} {getattr(node, 'name', '')}"
        for path in SOURCE
        for tree in [ast.parse(path.read_text())]
        for node in (tree, *tree.body)
        if node is tree or (isinstance(node, ast.ClassDef) and not node.name.startswith("_"))
        if not ast.get_docstring(node)
    ]
    assert silent == []


def test_the_folders_of_the_tests_are_those_of_the_source():
    def folders(top):
        return {path.parent.name for path in (ROOT / top).glob("*/*.py")}

    assert folders("tests") - {"e2e"} == folders("orchestrator")


def test_each_file_that_uses_a_private_name_of_a_library_is_listed():
    libraries = "asyncio|hydra|mlflow|omegaconf|ray|torch|triton|tvm|ms|db_utils|interpreter"
    private = re.compile(rf"\b({libraries})(\.\w+)*\._[a-zA-Z]|\._get_root\b")
    using = {str(p.relative_to(ROOT)) for p in SOURCE if private.search(p.read_text())}
    listed = re.findall(
        r"^\| `(orchestrator/\S+)` \|", (ROOT / "CONTRIBUTING.md").read_text(), re.M
    )
    assert {name for name in using if name.startswith("orchestrator")} <= set(listed)
    assert all((ROOT / name).exists() for name in listed)
