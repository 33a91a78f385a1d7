"""A replay shows the script its files as they were, destroys nothing, and keeps little."""

import fcntl
import json
import re
import shutil
import stat

import pytest

import estimator_harness as eh


def test_each_pass_sees_the_same_files(job_of):
    job = job_of("""
        model = estimator()
        for epoch in range(3):
            show(model.latest_checkpoint(), sorted(glob.glob("out/model.*")))
            model.train(rows).evaluate(rows)
            model.export_saved_model(f"out/export/{epoch}", serving)
            events = [e for f in glob.glob("out/eval/*") for e in v1.train.summary_iterator(f)]
            show(sorted(os.listdir("out/export")), sorted({e.step for e in events}))
            show(next(model.predict(rows))["seen"], counts())
        die()
    """)
    first = job.kill()
    assert job.run() == first and first[4] == [["0", "1"], [0, 4, 8]]


@pytest.mark.parametrize(
    "keep",
    [
        "shutil.rmtree('best', ignore_errors=True); shutil.copytree(path, 'best')",
        "os.system(f'rm -rf best; mv {path} best')",
        "shutil.rmtree('best', ignore_errors=True); os.symlink(os.path.abspath(path), 'best')",
    ],
    ids=["copy", "shell", "link"],
)
def test_the_best_export_survives_kills_of_the_resume(keep, job_of):
    job = job_of(f"""
        model = estimator()
        for epoch in range(3):
            model.train(rows)
            if epoch < 2:
                shutil.rmtree("out/export", ignore_errors=True)
                path = model.export_saved_model("out/export", serving).decode()
                os.path.islink("best") and os.remove("best")
                {keep}
            die(f"epoch {{epoch}}")
        show(counts("best/variables/variables"), counts())
    """)
    job.kill("epoch 2")
    job.kill("epoch 0")
    assert job.run() == [[[8, 0, 0], [12, 0, 0]]]


def test_a_killed_replay_is_undone_for_any_other_command(job_of):
    job = job_of("""
        model = estimator()
        for epoch in range(2):
            model.train(rows)
            os.listdir(out)
            die(f"epoch {epoch}")
    """)
    job.kill("epoch 1")
    job.kill("epoch 0")
    assert (job.out / "model.ckpt-4.index").exists()
    job.write("show(counts(), sorted(glob.glob('out/*.index')))")
    assert job.run() == [[[8, 0, 0], ["out/model.ckpt-8.index"]]]


def test_a_file_that_stays_open_gets_each_line_once(job_of):
    body = """
        os.makedirs(out, exist_ok=True)
        table = open("out/table.csv", "w")

        class Row(v1.train.SessionRunHook):
            def after_run(self, context, values):
                print(context.session.run(v1.train.get_global_step()), file=table)

        for epoch in range(3):
            estimator().train(rows, hooks=[Row(), Die()])
            print("epoch", epoch, file=table)
        table.close()
        show(open("out/table.csv").read())
    """
    job = job_of(body)
    job.kill("step 7")
    assert job.run() == job_of(body, "calm").run()


def test_a_table_that_a_hook_began_after_the_last_checkpoint_starts_anew(job_of):
    job = job_of("""
        class Row(v1.train.SessionRunHook):
            def after_run(self, context, values):
                header = [] if os.path.exists("out/table.csv") else ["step"]
                with open("out/table.csv", "a") as table:
                    print(*header, context.session.run(v1.train.get_global_step()), file=table)

        estimator().train(rows, hooks=[Row(), Die()])
        show(open("out/table.csv").read().split())
    """)
    job.kill("step 1"), job.kill("step 1")
    assert job.run() == [[["step", "1", "2", "3", "4"]]]


def test_what_others_have_written_stays(job_of):
    job = job_of("""
        model = estimator()
        for epoch in range(2):
            model.train(rows)
            shutil.rmtree("out/best", ignore_errors=True)
            model.export_saved_model("out/best", serving)
        if os.environ.get("KILL"):
            open("out/crash.txt", "w").write("the upload has failed")
        die()
        model.evaluate(rows)
    """)
    job.kill()
    for name in ("notes.txt", "best/notes.txt"):
        (job.out / name).write_text("mine")
    job.run()
    names = ("notes.txt", "best/notes.txt", "crash.txt")
    assert [(job.out / name).read_text() for name in names] == [
        "mine",
        "mine",
        "the upload has failed",
    ]


@pytest.mark.parametrize(
    "keep",
    [
        "shutil.copytree(path, tempfile.mktemp(dir='kept')); shutil.rmtree(path)",
        "subprocess.check_call(['mv', path, 'kept/'])",
    ],
    ids=["new names", "shell"],
)
def test_every_export_that_the_script_keeps_is_whole(keep, job_of):
    job = job_of(f"""
        os.makedirs("kept", exist_ok=True)
        for epoch in range(3):
            model = estimator(ballast=5000).train(rows, hooks=[Die()])
            path = model.export_saved_model("out/export", serving).decode()
            {keep}
            # An export is named after its second, and a name that was moved away is free again.
            time.sleep(max(0, int(os.path.basename(path)) + 1 - time.time()))
        show(sorted(counts(f"{{each}}/variables/variables")[0] for each in glob.glob("kept/*")))
    """)
    job.kill("step 11")
    assert job.run() == [[[4, 8, 12]]]


def test_a_file_that_was_edited_after_a_child_process_has_failed_stays(job_of):
    job = job_of("estimator('.').train(rows); subprocess.check_call(['sh', 'upload.sh'])")
    (job.folder / "upload.sh").write_text("exit 1")
    assert job.start().status == 1
    (job.folder / "upload.sh").write_text("touch uploaded")
    job.run()
    assert (job.folder / "uploaded").exists() and eh.load_run(job.folder).step == 4


def test_a_kill_in_an_export_leaves_nothing_for_good(job_of):
    job = job_of("""
        def dying():
            die()
            return serving()

        estimator().train(lambda: rows(day)).export_saved_model("out/export", dying)
        show([name[:4] == "temp" for name in os.listdir("out/export")])
    """)
    job.kill()
    assert [each.name[:4] for each in (job.out / "export").iterdir()] == ["temp"]
    assert job.run(DAY=2) == [[[False]]]


def test_the_disk_does_not_grow_with_the_epochs(job_of):
    job = job_of("""
        model = estimator(ballast=250_000)
        for epoch in range(6):
            model.train(rows)
            rest = model.predict(rows)
            next(rest), model.get_variable_value("seen")
            subprocess.run(["date"])
            shutil.rmtree("out/best", ignore_errors=True)
            os.mkdir("out/best")
            for file in glob.glob(model.latest_checkpoint() + ".*"):
                shutil.copy(file, "out/best")
            files = [os.stat(each) for each in glob.glob("out/**", recursive=True)]
            show(len({each.st_ino for each in files if each.st_size >= 10**6}))
    """)
    counts = [count for (count,) in job.run()]
    # Two are the harness's, two the script's copies, and one that of its last `predict`.
    assert counts[1:] == [5] * 5


def test_a_job_that_only_evaluates_takes_no_lock_and_sees_the_present(job_of):
    job = job_of("""
        os.makedirs(out, exist_ok=True)
        model = estimator()
        if os.environ.get("ROLE"):
            show(model.latest_checkpoint(), model.evaluate(rows)["global_step"])
        else:
            model.latest_checkpoint() or model.train(rows, hooks=[Die()])
            show(counts())
    """)
    job.kill("step 3")
    assert job.run(ROLE="evaluator") == [["out/model.ckpt-2", 2]]
    with (job.out / "harness/lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert job.run(ROLE="evaluator") == [["out/model.ckpt-2", 2]]
    assert job.run() == [[[4, 0, 0]]]
    assert "Resuming from step 2" in job.last.said


def test_a_journal_from_elsewhere_reaches_no_file_that_the_script_leaves_alone(job_of, tmp_path):
    job = job_of("estimator().train(rows); os.path.exists('../victim'); die()", "first")
    job.kill()
    shutil.copytree(job.folder, tmp_path / "copy")
    mark = tmp_path / "copy/out/harness/journal/marks/1.json"
    values = json.loads(mark.read_text())
    planted = {"kind": "file", "size": 3, "text": "YWJj"}
    for name in (str(tmp_path / "victim"), "./../../victim"):
        values["first"][name] = None
        values["changes"][name] = [planted, "other", False]
    mark.write_text(json.dumps(values))
    job.folder = tmp_path / "copy"
    job.run()
    assert not (tmp_path / "victim").exists()


NOISY = """
    split = [np.random.rand(), np.random.default_rng().random()]

    def noisy(features, mode):
        total = v1.get_variable("total", initializer=0.0)
        noise = total.assign_add(tf.random.normal([]))
        step = tf.group(noise, v1.train.get_global_step().assign_add(1))
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)

    model = tf.estimator.Estimator(noisy, config=estimator().config)
    model.train(rows, hooks=[Die()], steps=4)
    show(split, model.get_variable_value("total"))
"""


def test_a_drawn_seed_is_secret_and_a_resume_keeps_it(job_of):
    job = job_of(NOISY)
    job.kill("step 3")
    seed_file = job.out / "harness/seed.yaml"
    secret = seed_file.read_bytes().split()[1]
    assert int(secret) > 2**64 and stat.S_IMODE(seed_file.stat().st_mode) == 0o600
    others = [each for each in job.out.rglob("*") if each.is_file() and each != seed_file]
    assert [each for each in others if secret in each.read_bytes()] == []
    graph = (job.out / "graph.pbtxt").read_text()
    assert set(re.findall(r'"seed2?"\s+value {\s+i: (\d+)', graph)) == {"0"}

    resumed = job.run()
    assert job_of(NOISY, "repeated").run(f"--config={seed_file}") == resumed
    (split, total), other = resumed[0], job_of(NOISY, "other").run()[0]
    assert len({*split, total, *other[0], other[1]}) == 6


def test_state_that_cannot_be_saved_marks_the_run(job_of):
    job = job_of("""
        class Rates(v1.train.SessionRunHook):
            rates = (0.1**n for n in range(9))

            def after_run(self, context, values):
                next(self.rates)

        estimator().train(rows, hooks=[Rates()])
    """)
    job.run()
    (cause,) = eh.load_run(job.out).inexact_resume_causes
    assert "`rates`" in cause


def test_stocks_lines_are_logged_and_an_error_is_in_the_log_file(job_of, forks):
    job = job_of("""
        tf.get_logger().setLevel("INFO")
        config = tf.estimator.RunConfig(f"out-{day}", log_step_count_steps=3)
        tf.estimator.Estimator(model_fn, config=config).train(lambda: rows().repeat(2))
        raise OSError("the upload has failed")
    """)

    def lines(done):
        wanted = ("loss = ", "global_step/sec", "Loss for final", "Saving checkpoints for")
        found = [line for line in done.output.splitlines() if any(map(line.__contains__, wanted))]
        return sorted(re.sub(r"[\d.]+(e.\d+)?", "N", line) for line in found)

    stock = forks.run("exec", "script.py", cwd=job.folder, DAY=0)
    managed = job.start("--set=fast_columns=false", "--set=async_checkpoints=false")
    assert lines(managed) == lines(stock) and "step = 6 (" in managed.output
    assert "the upload has failed" in (job.folder / "out-1/harness/logs/worker-0.log").read_text()


@pytest.mark.parametrize("where", ["epoch 0", "step 11"])
def test_a_script_that_notes_its_own_progress_trains_each_epoch_once(where, job_of):
    job = job_of("""
        first = json.load(open("progress.json")) if os.path.exists("progress.json") else 0
        for epoch in range(first, 4):
            estimator().train(rows, hooks=[Die()])
            with open("progress.json", "w") as file:
                json.dump(epoch + 1, file)
            die(f"epoch {epoch}")
        show(counts())
    """)
    job.kill(where)
    assert job.run() == [[[16, 0, 0]]] and job.last.warnings == []


def test_a_sign_that_the_script_has_run_before_stays(job_of):
    job = job_of("""
        for epoch in range(2):
            estimator().train(rows)
            if not os.path.exists(f"died-{epoch}"):
                open(f"died-{epoch}", "w").write("yes")
                os.kill(os.getpid(), 9)
        show(counts())
    """)
    job.kill(), job.kill()
    assert job.run() == [[[8, 0, 0]]]


def test_a_script_may_copy_its_whole_model_dir(job_of):
    job = job_of("""
        for epoch in range(3):
            estimator().train(rows)
            shutil.copytree(out, f"epoch-{epoch}")
        die()
        show([counts(f"epoch-{epoch}")[0] for epoch in range(3)])
    """)
    job.kill()
    marks = (job.out / "harness/journal/marks").iterdir()
    assert [each for each in marks if "/journal" in each.read_text()] == []
    assert job.run() == [[[4, 8, 12]]]
