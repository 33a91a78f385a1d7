"""Starts a new run from earlier weights, and says which ones were found."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private import savers
from estimator_harness.compat.tf_types import Coordinator, Saver, Session
from estimator_harness.errors import UsageError
from estimator_harness.logs import logger, write_to_file
from estimator_harness.storage import stock_checkpoints, stores
from estimator_harness.storage.status import holds_run_or_search, pinned_checkpoint, run_in

_MAX_NAMES_ON_SCREEN = 10


@contextlib.contextmanager
def find_checkpoint(source: str, collective: Collective, key: str = "warm_start") -> Iterator[str]:
    """The prefix behind a config key: a run, an Estimator's model_dir, or a prefix itself."""
    source = os.path.expanduser(source)
    is_in_bucket = stores.needs_working_copy(source)
    if (is_in_bucket or not stores.is_url(source)) and holds_run_or_search(source):
        while True:  # The run may be saving, and all workers must load the same step.
            run = run_in(source)
            with pinned_checkpoint(run, "latest") as pinned:
                chosen = collective.all_gather_object("warm start", (run.location, pinned.step))
                if len(set(chosen)) == 1:
                    yield pinned.prefix
                    return
    if is_in_bucket:
        prefix = stock_checkpoints.fetch_latest(source)
    else:
        prefix = tf.train.latest_checkpoint(source) if tf.io.gfile.isdir(source) else source
    if not prefix or not tf.compat.v1.train.checkpoint_exists(prefix):
        raise UsageError(
            f"Config key '{key}' is {source}, where there is no checkpoint. Give a run "
            "directory, an Estimator's model_dir, or a checkpoint's prefix."
        )
    yield prefix if "://" in prefix else os.path.abspath(prefix)


class WarmStart(tf.compat.v1.train.SessionRunHook):
    """The first hook of a run that has no checkpoint of its own."""

    def __init__(self, source: str | None, prefix: str | None, *, has_own_settings: bool):
        self._source = source  # As the user knows it: the prefix may be a pinned copy's.
        self.prefix = prefix
        self._has_own_settings = has_own_settings
        self._global_step = tf.compat.v1.train.get_global_step()
        self._variables = [v for v in tf.compat.v1.global_variables() if v is not self._global_step]
        # Estimator applies its own settings after this, by replacing initialisers.
        self._initializers = [variable.initializer for variable in self._variables]
        self._saver = None

    def begin(self) -> None:
        if self._has_own_settings:
            pairs = zip(self._variables, self._initializers, strict=True)
            loaded = [variable for variable, old in pairs if variable.initializer is not old]
            self._report("the Estimator's warm-start settings", loaded)
        if self.prefix:
            self._saver = self._saver_of_matches(self.prefix)
        self._reset_step = tf.compat.v1.assign(self._global_step, 0)

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        if self._saver:
            self._saver.restore(session, self.prefix)
        session.run(self._reset_step)

    def _saver_of_matches(self, prefix: str) -> Saver | None:
        reader = tf.train.load_checkpoint(prefix)
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        keys = savers.checkpoint_keys(prefix)
        matches: dict[str, list[Any]] = {}
        for variable in self._variables:
            name = savers.saved_name(variable)
            key = keys.get(name, name)
            expected = savers.saved_shape(variable), variable.dtype.base_dtype
            if (shapes.get(key), dtypes.get(key)) == expected:
                matches.setdefault(key, []).append(variable)
        if not matches:
            raise UsageError(
                f"No variable of the model matches one in {self._source} by name, shape and type. "
                f"The model has {some(map(savers.saved_name, self._variables))}; the "
                f"checkpoint has {some(shapes)}. Check warm_start."
            )
        self._report(
            str(self._source), [variable for parts in matches.values() for variable in parts]
        )
        by_key = {key: parts if len(parts) > 1 else parts[0] for key, parts in matches.items()}
        tables = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS)
        for table in tables:
            if all(spec.name in shapes for spec in table.specs):
                by_key[table.name] = table
        return tf.compat.v1.train.Saver(by_key)

    def _report(self, source: str, loaded: list[Any]) -> None:
        found = set(map(savers.saved_name, loaded))
        missing = set(map(savers.saved_name, self._variables)) - found
        logger.info("Warm start from %s loaded %d variables: %s.", source, len(found), some(found))
        if missing:
            logger.info("It did not load %d: %s.", len(missing), some(missing))
        write_to_file(f"Loaded: {sorted(found)}\nNot loaded: {sorted(missing)}")


def some(names: Iterable[str]) -> str:
    names = sorted(set(names))
    rest = len(names) - _MAX_NAMES_ON_SCREEN
    return ", ".join(names[:_MAX_NAMES_ON_SCREEN]) + (f" and {rest} more" if rest > 0 else "")
