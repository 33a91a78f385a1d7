"""The docs' examples run, and their tables match the code."""

import ast
import dataclasses
import re
import shlex
from pathlib import Path

import pytest
from support import ROOT, command

import estimator_harness as eh
from estimator_harness.cli.commands import COMMANDS
from estimator_harness.config import sources
from estimator_harness.config.schema import Config, EarlyStopping

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "yaml":
            Path("example.yaml").write_text(code)
            assert sources.resolve(["example.yaml"]) != Config()
        elif language == "sh":
            for line in code.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert (program, command(*arguments)) == ("estimator-harness", 0), line
        elif file := re.match(r"# (\S+\.py)\n", code):
            Path(file[1]).write_text(code)
        else:
            exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
    assert [each for each in targets if not (page.parent / each).exists()] == []


def first_cells(page):
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    return [re.findall(r"`(.*?)`", row) for row in rows if "`" in row]


def test_each_key_flag_and_field_is_documented():
    keys = {field.name for field in dataclasses.fields(Config)} - {"early_stopping"}
    keys |= {f"early_stopping.{field.name}" for field in dataclasses.fields(EarlyStopping)}
    assert {names[0] for names in first_cells("config.md")} == keys
    cells = [name for names in first_cells("commands.md") for name in names]
    assert {field.name for field in dataclasses.fields(eh.Run)} <= set(cells)
    for name, each in COMMANDS.items():
        usage = next(cell for cell in cells if cell.split()[0] == name)
        assert set(re.findall(r"--(\w+)", usage)) == set(each.flags)


def test_imports_point_down_the_layers():
    rows = [
        names
        for names in first_cells("architecture.md")
        if " " not in names[0] and "/" not in names[0]
    ]
    depth = {name: index for index, names in enumerate(rows) for name in names}
    package = ROOT / "estimator_harness"
    for path in package.rglob("*.py"):
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if layer[0] != "_" else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("estimator_harness"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert depth[name] >= depth[layer], f"{path} imports {name}"
