"""Records how a managed script has ended.

| The script has                        | Its record | Its journal |
| ended well, with no training undone   | completed  | goes        |
| ended well, with training undone      | see below  | stays       |
| raised in a call                      | the call's | stays       |
| raised between calls                  | the error  | stays       |
| caught a signal's KeyboardInterrupt   | as it was  | stays       |

Training that is left undone counts as an interruption between calls.
"""

import contextlib

from estimator_harness.errors import Interrupted, RunError
from estimator_harness.scripts.managed_dir import ManagedDir
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.replay.resumption import Resumption
from estimator_harness.storage.scripts.model_dir import RUN_FOLDER, ModelDir


def record(
    process: Process, resumption: Resumption, error: BaseException | None, *, is_finished: bool
) -> tuple[RunError | None, list[ModelDir]]:
    """Returns an error if the script has left training undone, and the model_dirs to tidy."""
    journal = resumption.journal
    is_midway = journal is not None and journal.has_failed_call
    locked = [managed for managed in resumption.dirs.values() if managed.record]
    refusal = None
    if is_finished and resumption.is_unfinished():
        is_finished, error, refusal = False, Interrupted(0), _ended_early(locked[0])
    if journal:
        journal.leave(will_restart=True)
        journal.put_back()
        with contextlib.suppress(OSError):  # What changes after this is not the script's doing.
            journal.mark()
    resumption.watch.attach(None)
    resumption.watch.is_before_first_call = False
    for managed in locked:
        managed.close_event_files()
    process.paths.upload_at_end()
    finished = []
    for managed in locked:
        if is_finished:
            managed.note_end(None)
            if managed.model_dir.run.store.is_local:
                finished.append(managed.model_dir)
            else:  # A removal in a bucket needs the lock.
                managed.model_dir.forget_script()
        elif error and not is_midway:
            managed.note_end(error)
        managed.close()
    return refusal, finished


def _ended_early(managed: ManagedDir) -> RunError:
    return RunError(
        "The script has ended before it came back to the call of `train` that it had stopped in, "
        f"so the training in {managed.model_dir.location} is not finished. Does it skip training "
        f"when it finds its own files? To give that training up, remove {RUN_FOLDER}/ there."
    )
