"""The report, in a real browser."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import FLEXIBLE, X, Y
from selenium import webdriver
from selenium.webdriver.common.by import By
from support import TESTS, command, missing_tool

import estimator_harness as eh
from estimator_harness.report import curves
from estimator_harness.storage.directory import RunDirectory

pytestmark = pytest.mark.any_stack

NASTY = '</pre><img src=x onerror="document.title=1"> $\\frac$ 名前'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = map(shutil.which, ("chromium", "chromedriver"))
    if not (chromium and driver):
        missing_tool("chromium and chromedriver must be on the PATH.")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"]
    for flag in ("headless", "no-first-run", *(f"disable-{each}" for each in quiet)):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE localhost")
    options.add_argument(f"--user-data-dir={tmp_path_factory.mktemp('profile')}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def opened(browser, run_dir, *others, title=None):
    assert command("report", run_dir, *others) == 0
    page = Path("comparison.html") if others else run_dir / "report.html"
    return shown(browser, page, title or run_dir.name)


def shown(browser, page, title):
    """Also checks what holds for every page. Returns a function that finds elements."""
    browser.get(page.resolve().as_uri())
    assert browser.title == title
    assert browser.get_log("browser") == []  # A request would break the page's policy.
    assert browser.find_elements(By.CSS_SELECTOR, "img, script") == []
    for width in (420, 1200):
        browser.set_window_size(width, 900)
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)


def test_a_run(browser, run_dir):
    hyperparameters = {"global_batch_size": 8, "export": True, NASTY: NASTY}
    config = {"validate_every": 10, "metric": "auc", "mode": "max"}
    for steps in (30, 60):
        config = {**config, "hyperparameters": hyperparameters, "max_steps": steps}
        run = eh.train(FLEXIBLE, config, run_dir=run_dir)
    with (run_dir / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 60, "kind": "train", "metrics": {NASTY: None}}), file=file)
    find = opened(browser, run_dir)
    captions = [each.text for each in find("figcaption")]
    assert captions[:2] == ["auc", "loss"] and NASTY in captions
    chart = find("figure")[1]
    assert all(word in chart.text for word in ("training", "validation", "best step", "restart"))
    ticks = {each.text: each.rect for each in chart.find_elements(By.CSS_SELECTOR, "text")}
    for mark, step in (("#restart-30", 30), ("#best-step", run.best_step)):
        line, tick = chart.find_element(By.CSS_SELECTOR, mark).rect, ticks[str(step)]
        assert line["x"] == pytest.approx(tick["x"] + tick["width"] / 2, abs=3)
    sections = {each.get_attribute("id"): each.text for each in find("section")}
    assert "<img src=x" in sections["config"] and "名前" in sections["config"]
    assert f"{run.metrics['auc']:.5g}" in sections["metrics"]
    assert run.versions["tensorflow"] in sections["versions"]
    assert "checkpoints/60" in sections["checkpoints"] and "exports/raw/" in sections["exports"]
    assert sum(each.rect["width"] for each in find(".bar div")) > 100


def test_several_runs(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders, runs = [tmp_path / "a/run", tmp_path / "<img src=x>/run"], []
    for folder, steps, more in zip(folders, (20, 40), ({}, {NASTY: NASTY}), strict=True):
        config = {"validate_every": 10, "hyperparameters": {"global_batch_size": 8, **more}}
        runs.append(eh.train(FLEXIBLE, {**config, "max_steps": steps}, run_dir=folder))
    find = opened(browser, *folders, folders[0], title="a/run, <img src=x>/run")
    rows = find("#differences tr")[1:]
    assert [[cell.text for cell in row.find_elements(By.XPATH, "*")][:2] for row in rows] == [
        ["max_steps", "20"],
        [f"hyperparameters.{NASTY}", "unset"],
    ]
    assert all(f"{run.best_metrics['auc']:.5g}" in find("#runs")[0].text for run in runs)
    chart = next(each for each in find("figure") if "auc (validation)" in each.text)
    lines = [chart.find_element(By.CSS_SELECTOR, f"#run-{number} > path") for number in (0, 1)]
    assert lines[1].rect["width"] == pytest.approx(3 * lines[0].rect["width"], rel=0.05)
    colour = "return getComputedStyle(arguments[0])[arguments[1]]"
    legend = [browser.execute_script(colour, e, "borderTopColor") for e in find(".legend .line")]
    assert legend == [browser.execute_script(colour, each, "stroke") for each in lines]
    assert len(set(legend)) == 2


def test_five_runs_fit_and_a_script_has_the_name_of_its_model_dir(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = [tmp_path / f"a-day-with-a-long-name-{number}" for number in range(4)]
    for folder in folders:
        shutil.copytree(TESTS / "released/format-1", folder)
    (record,) = shutil.copytree(TESTS / "released/script-1", tmp_path / "copy").rglob("run.json")
    script = record.parent.parent.rename(tmp_path / "clicks")
    find = opened(browser, *folders, script, title=", ".join(p.name for p in [*folders, script]))
    (table,) = find("#runs table")
    assert table.rect["x"] + table.rect["width"] <= 1200 and "clicks" in table.text


def test_a_days_lineage_and_its_scores(browser, tmp_path):
    config = {"steps": 2, "hyperparameters": {"global_batch_size": 8, "export": True}}
    old = eh.train(FLEXIBLE, config, run_dir=tmp_path / "old").run_dir
    new = eh.train(FLEXIBLE, {**config, "continue_from": old}, run_dir=tmp_path / "new").run_dir
    assert f"{old}, at step 2" in opened(browser, Path(new))("#lineage")[0].text

    with (tmp_path / "rows.jsonl").open("w") as file:
        for number, (x, y) in enumerate(zip(X.tolist(), Y.tolist(), strict=True)):
            row = {"x": x, "id": 0, "y": y, "town": NASTY if number < 9 else "Oslo"}
            print(json.dumps(row), file=file)
    flags = ["--label=y", "--slice_by=town", "--require=auc>0.999", f"--baseline={old}"]
    page, rows = tmp_path / "gate.html", tmp_path / "rows.jsonl"
    assert command("evaluate", new, f"--input={rows}", f"--output={page}", *flags) == 1
    find = shown(browser, page, f"{new} on {rows}")
    *_, small, large = find("#slices tr")
    assert NASTY in small.text and "too small to judge" in small.text and "failed" in large.text
    assert "baseline" in find("#calibration figure")[0].text


def test_a_run_in_progress_with_a_million_rows(browser, run_dir):
    shutil.copytree(TESTS / "released/format-1", run_dir)
    record = run_dir / "run.json"
    record.write_text(record.read_text().replace('"completed"', '"running"'))
    row = '{"step": %d, "kind": "train", "metrics": {"loss": %g}}\n'
    rows = (row % (step, 900 if step == 654_321 else 1 + step % 7) for step in range(8, 10**6))
    with (run_dir / "metrics.jsonl").open("a") as file:
        file.writelines([*rows, '{"step": 1000000, "ki'])
    with RunDirectory(run_dir).locked():
        find = opened(browser, run_dir)
    assert find("h1 .state")[0].text == "running"
    assert "1000" in find("figure")[0].text.split()  # The axis reaches the one spike.
    assert (run_dir / "report.html").stat().st_size < 300_000


def test_a_search(browser, run_dir):
    shutil.copytree(TESTS / "released/search-1", run_dir)
    for file in (run_dir / "search.json", run_dir / "config.yaml"):
        file.write_text(
            file.read_text().replace("plain", json.dumps(NASTY)[1:-1].replace('\\"', ""))
        )
    search = eh.load_run(run_dir)
    find = opened(browser, run_dir)
    ranked = [int(row.text.split()[0]) for row in find("#ranking tbody tr")]
    assert ranked[0] == search.best_trial and sorted(ranked) == list(range(len(search.trials)))
    assert "<img src=x" in find("#ranking")[0].text and "KeyError" in find("#ranking")[0].text
    scored = [trial for trial in search.trials if trial["score"] is not None]
    assert len(find("#curves [id^=trial-]")) == len(scored)
    assert [each.text for each in find("#hyperparameters figcaption")] == ["x", "fate"]
    assert "</pre><img" in find("#hyperparameters")[0].text


def test_the_runs_own_files_are_safe(run_dir, tmp_path):
    shutil.copytree(TESTS / "released/format-1", run_dir)
    assert command("report", run_dir, f"--output={run_dir / 'metrics.jsonl'}") == 2
    assert command("report", run_dir, f"--output={tmp_path}") == 2
    assert command("report", tmp_path / "nothing") == 2
    assert command("report", run_dir, f"--output={tmp_path / 'new/page.html'}") == 0


@given(st.lists(st.floats(-1e9, 1e9) | st.just(np.nan), min_size=1, max_size=200))
def test_thinning_keeps_the_ends_and_the_extremes(values):
    values = np.array([*values, 0.0])
    curve = curves.thinned(np.arange(len(values)), values, 10)
    assert len(curve.steps) <= 10 and (curve.steps[0], curve.steps[-1]) == (0, len(values) - 1)
    np.testing.assert_array_equal(curve.values, values[curve.steps])
    for extreme in (np.nanmin, np.nanmax):
        assert extreme(curve.values) == extreme(values)
