"""The docs' examples run, and their tables match the code."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest
from support import ROOT, command, first_cells

import estimator_harness as eh
from estimator_harness.cli.commands import COMMANDS
from estimator_harness.config import sources
from estimator_harness.config.schema import KEYS, SECTIONS, Config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.any_stack
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    if "seed.yaml" in page.read_text():
        request.getfixturevalue("drawn_seeds")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text()):
        file = re.match(r"# (\S+\.(?:py|yaml))\n", code)
        if file:
            Path(file[1]).parent.mkdir(exist_ok=True)
            Path(file[1]).write_text(code)
        elif language == "yaml":
            Path("example.yaml").write_text(code)
            assert sources.resolve(["example.yaml"]) != Config()
        elif language == "sh":
            for line in code.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert (program, command(*arguments)) == ("estimator-harness", 0), line
        else:
            exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
    assert [each for each in targets if not (page.parent / each).exists()] == []


def test_each_key_flag_and_field_is_documented():
    keys = set(KEYS) - SECTIONS.keys()
    keys |= {f"{name}.{f.name}" for name, cls in SECTIONS.items() for f in dataclasses.fields(cls)}
    assert {names[0] for names in first_cells("config.md", until="## The seed")} == keys
    cells = [name for names in first_cells("commands.md") for name in names]
    assert {field.name for field in dataclasses.fields(eh.Run)} <= set(cells)
    for name, each in COMMANDS.items():
        usage = next(cell for cell in cells if cell.split()[0] == name)
        assert set(re.findall(r"--(\w+)", usage)) == set(each.flags)
