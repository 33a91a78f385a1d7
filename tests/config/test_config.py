import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

import estimator_harness as eh
from estimator_harness.config import recorded, sources, text
from estimator_harness.config.schema import Config
from estimator_harness.loop.schedule import Schedule

YAML = "max_steps: 1e3\n\nhyperparameters:\n  rate: 1e-3  # small\n  name: Zoë\n"
JSON = '{\n\t"max_steps": 1000, "hyperparameters": {"rate": 1e-3, "name": "Zoë"}}\n'


@pytest.mark.parametrize(("name", "content"), [("a.yaml", YAML), ("a.json", JSON)])
@pytest.mark.parametrize(
    "save",
    [
        lambda content: content.encode(),
        lambda content: codecs.BOM_UTF8 + content.replace("\n", "\r\n").encode(),
        lambda content: content.encode("utf-16"),
    ],
)
def test_files_as_people_save_them(name, content, save, tmp_path):
    (tmp_path / name).write_bytes(save(content))
    config = sources.resolve([tmp_path / name])
    assert (config.max_steps, config.hyperparameters) == (1000, {"rate": 0.001, "name": "Zoë"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_step: 3", "Unknown config key 'max_step'. Did you mean 'max_steps'"),
        ("patience: 3", "Did you mean 'early_stopping.patience'"),
        ("max_steps: soon", "'max_steps' must be a whole number of at least 1, but is 'soon'"),
        ("workers: true", "'workers' must be a whole number"),
        ("mode: best", "'mode' must be one of min, max"),
        ("hosts: '-oProxyCommand=x'", "'hosts' must be hosts"),
        ("seed: 1\nseed: 2", "line 2: the key 'seed' is already set on line 1"),
        ("seed: !!python/object/apply:os.getpid []", "is not allowed"),
        ("data:\n\ta: 1", "use spaces"),
        ("- 1", "must hold a mapping"),
        ("early_stopping: {patience: 2}", "Set 'validate_every' too"),
        ("data: &a {b: *a}", "nested more than 32"),
        ("data: " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "larger than 1 MiB"),
        (
            "data:\n  a0: &a0 [1, 1]\n"
            + "".join(f"  a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(28)),
            "more than 200,000 values",
        ),
        (
            "data:\n  m0: &m0 {k: 1}\n"
            + "".join(f"  m{i + 1}: &m{i + 1} {{<<: *m{i}, k{i}: 1}}\n" for i in range(20_000)),
            "more than 200,000 values",
        ),
        (f"data: {{a: &a {'x' * 10**5}, b: [{'*a,' * 10**5}]}}", "4,194,304 characters"),
        ("data: {<<: {a: 1}, b: 1, b: 2}", "the key 'b' is already set"),
        ("data: {[a]: 1}", "a key must be text or a number"),
        ("workers: 5000", "at most 4096, or 'auto', but is 5000"),
        ("search: 3", "'search' must be a mapping"),
        ("search: {parallel: 1.5}", "'search.parallel' must be a whole number"),
        ("checkpoint_every_secs: .inf", "must be a number of seconds above 0"),
        ("loss_scale: 0", "'dynamic' or a number above 0, but is 0"),
        ("profile_steps: [5, 3]", "a first and a last step"),
        ("hyperparameters: {global_batch_size: a}", "'hyperparameters.global_batch_size' must"),
        ("3: 4", "Unknown config key '3'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_config_gets_its_cause(content, message, tmp_path):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(eh.UsageError, match=message):
        sources.resolve([tmp_path / "a.yaml"])


def test_scalars_and_merge_keys_read_as_documented():
    words = "[010, 1_000, 0x1f, 1e-3, -.5, no, On, y, ~, 12:30, 2020-01-01, 0o7, '1']"
    expected = [
        10,
        1000,
        31,
        0.001,
        -0.5,
        False,
        True,
        "y",
        None,
        "12:30",
        "2020-01-01",
        "0o7",
        "1",
    ]
    assert repr(text.parse_yaml(words, "test")) == repr(expected)
    merged = text.parse_yaml("[&a {x: 1, y: 2}, &b {<<: *a, y: 3}, {<<: [*b, *a], z: 4}]", "test")
    assert merged[1:] == [{"x": 1, "y": 3}, {"x": 1, "y": 3, "z": 4}]


def test_a_config_that_grows_past_a_mebibyte_when_recorded_reads_back(tmp_path):
    config = sources.resolve([{"data": {"words": ["x" * 1000] * 1100}}])
    (tmp_path / "config.yaml").write_text(text.dump(config.to_mapping()))
    assert recorded.read(tmp_path / "config.yaml") == config


def test_later_sources_win_key_by_key():
    first = {"seed": 1, "hyperparameters": {"a": 1, "b": {"c": 2, "d": 3}}}
    config = sources.resolve([first, sources.parse_assignment("hyperparameters.b.c=[1e-2, x=y]")])
    assert (config.seed, config.hyperparameters) == (1, {"a": 1, "b": {"c": [0.01, "x=y"], "d": 3}})


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.sampled_from(["1e3", "010", "no", "2020-01-01", "12:30", "<<", "=", "~"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(st.text() | st.integers(), VALUES, max_size=4))
def test_a_recorded_config_reads_back_the_same(data):
    config = sources.resolve([{"data": data}])
    assert Config.from_mapping(text.parse_yaml(text.dump(config.to_mapping()), "test")) == config


PERIODS = st.none() | st.integers(1, 30)


@given(st.integers(1, 100), st.integers(1, 30), PERIODS, PERIODS, st.integers(0, 99))
def test_running_to_the_next_event_skips_nothing(max_steps, report, validate, checkpoint, start):
    schedule = Schedule(
        max_steps=max_steps,
        report_every=report,
        validate_every=validate,
        checkpoint_every=checkpoint,
        summarize_every=None,
    )
    step = start = start % max_steps
    visited = []
    while not schedule.is_last(step):
        visited.append(step := schedule.next_event(step))
    periods = [each for each in (report, validate, checkpoint) if each]
    due = [s for s in range(start + 1, max_steps) if any(s % period == 0 for period in periods)]
    assert visited == [*due, max_steps]
    assert schedule.validates(max_steps) and schedule.checkpoints(max_steps)
    assert all(schedule.reports(s) or schedule.checkpoints(s) for s in visited)
