"""The docs' examples run, their links resolve, and their tables match the code."""

import dataclasses
import logging
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from support import COMMAND, ROOT, command, first_cells, missing_tool, run_process

import estimator_harness as eh
from estimator_harness.cli.commands import COMMANDS
from estimator_harness.config import sources
from estimator_harness.config.schema import KEYS, SECTIONS, Config

PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")),
    *sorted(ROOT.glob("docs/*.md")),
]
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
                if program == "python":
                    done = run_process(sys.executable, *arguments)
                    assert done.returncode == 0, done.stderr
                    continue
                status = int(line.endswith("# Exits with 1."))
                assert (program, command(*arguments)) == ("estimator-harness", status), line
        else:
            exec(code, names)


@pytest.mark.any_stack
def test_the_readmes_script_is_killed_and_resumes(tmp_path, monkeypatch, capsys):
    readme = (ROOT / "README.md").read_text()
    pasted = re.search(r"(?ms)^```bash\n(.*?)^```", readme)[1]
    # Under Bazel the command is not installed. Each call also prints its exit status.
    function = f'estimator-harness() {{ {shlex.join(COMMAND)} "$@"; echo "exit $?"; }}\n'
    variables = {**os.environ, "PYTHONUNBUFFERED": "1"}
    done = run_process("bash", "-c", function + pasted, cwd=tmp_path, env=variables)
    assert re.findall(r"exit (\d+)", done.stdout) == ["137", "0", "0"], done.stderr
    killed, resumed, status, _ = (each.splitlines() for each in re.split(r"exit .*\n", done.stdout))

    (tmp_path / "stock").mkdir()
    monkeypatch.chdir(tmp_path / "stock")
    level = logging.getLogger("tensorflow").level
    try:
        assert command("exec", tmp_path / "fit_line.py") == 0
    finally:
        logging.getLogger("tensorflow").setLevel(level)
    stock = capsys.readouterr().out.splitlines()
    assert (killed, resumed) == (stock[:2], stock)
    assert f"`{resumed[-1]}`" in readme
    assert any("completed at step 40" in line for line in status)


@pytest.mark.any_stack
@pytest.mark.parametrize("version", ["1.15", pytest.param("2.15", marks=pytest.mark.slow)])
def test_the_recipe_proves_a_move(version, tmp_path):
    page = (ROOT / "docs/moving-in.md").read_text()
    (tmp_path / "fit.py").write_text(re.search(r"(?ms)^# fit.py\n.*?(?=^```)", page)[0])
    (tmp_path / "rows.csv").write_text("x\n0.5\n2\n")
    recipe = re.search(r"(?ms)^```bash\n(.*?)^```", page)[1]
    python = ROOT / ".venv-legacy/bin/python"
    if version == "1.15":
        found = run_process(ROOT / "tests/find_tensorflow", version, timeout=900)
        python = Path(found.stdout.strip()) if found.returncode == 0 else missing_tool(found.stderr)
    else:
        recipe = recipe.replace(" --tf1", "")
    if not python.exists():
        missing_tool("There is no environment with TensorFlow 2.15. Run: make test STACK=legacy")
    function = f'set -e; estimator-harness() {{ {shlex.join(COMMAND)} "$@"; }}\n'
    variables = {"PATH": os.environ["PATH"], "OLD_PYTHON": str(python), "PYTHONPATH": str(ROOT)}
    done = run_process("bash", "-c", function + recipe, cwd=tmp_path, env=variables)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert "outputs of 2 rows compared" in done.stdout and "They are equal" in done.stdout


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors_of(page):
    """The names that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        # Under Bazel a page is a symlink, and the examples are only beside its source.
        target = page.resolve().parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\(([^):]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link)] == []


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    listed = {ROOT / path for path in re.findall(r"\]\((.*?)\)", table)}
    assert listed == set(PAGES) - {ROOT / "README.md"}


def test_each_key_flag_and_field_is_documented():
    keys = set(KEYS) - SECTIONS.keys()
    keys |= {f"{name}.{f.name}" for name, cls in SECTIONS.items() for f in dataclasses.fields(cls)}
    assert {names[0] for names in first_cells("config.md", until="## The seed")} == keys
    cells = [name for names in first_cells("commands.md") for name in names]
    assert {field.name for field in dataclasses.fields(eh.Run)} <= set(cells)
    for name, each in COMMANDS.items():
        usage = " ".join(cell for cell in cells if cell.split()[0] == name)
        assert set(re.findall(r"--(\w+)", usage)) == set(each.flags)
