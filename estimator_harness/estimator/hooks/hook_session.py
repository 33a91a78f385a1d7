"""Watches what hooks run on the training session.

A hook may run ops of its own between steps, as a GAN's does for its second optimizer. Each such
run must draw new random numbers, the batches that it takes count towards the input's position,
and a step that fails after it can't be undone.
"""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.api.hooks import RunHook
from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.tf_types import Hook, Session, SessionRunArgs
from estimator_harness.estimator.train_graph import TrainGraph
from estimator_harness.graphs import ancestry
from estimator_harness.graphs.random_streams import derive_seed
from estimator_harness.parallel.global_batch import GlobalBatch
from estimator_harness.storage.checkpoint_folder import CheckpointFolder

# Prefixes of the types of ops that only move a value into a variable.
_STORING = ("Assign", "Var", "ReadVariable", "Identity", "NoOp", "Const", "Cast")
_FILE = "hook_draws.json"


@dataclasses.dataclass(frozen=True)
class _Effects:
    # Identifies the fetches and feeds, and is the same in every process.
    key: str
    draws: bool
    writes: bool
    # The names of the variables that it writes.
    written: set[str]
    # Whether the run does more than store a value, which is all that `variable.load` does.
    computes: bool
    readers: list[str]
    restarts_input: bool
    ops: set[tf.Operation]


class HookSession:
    def __init__(
        self,
        graph: TrainGraph,
        batch: GlobalBatch | None,
        reads: collections.Counter[str],
        own_op: tf.Operation | None,
    ) -> None:
        """`reads` counts the batches that hooks take, by reader. `own_op` starts the input."""
        self._own_op = own_op
        self._batch = batch
        # How many runs have changed the model or its input, and the hooks that made them.
        self.changes = 0
        # Whether checkpoints hold the Python state of hooks that are no RunHook.
        self.saves_all_hooks = False
        self.changing_hooks: set[int] = set()
        self._written: dict[int, set[str]] = collections.defaultdict(set)
        self._reads = reads
        self.inexact_causes: list[str] = []
        self._graph = graph
        self._draws: collections.Counter[str] = collections.Counter()
        self._effects: dict[tuple[str, ...], _Effects] = {}
        self._changing_runs: dict[str, set[tf.Operation]] = {}
        self._keys_run: set[tuple[str, ...]] = set()
        # The hook that is being called for a step. None before the first one.
        self.hook: Hook = None
        # The hooks that run on rank 0 alone.
        self.chief_hooks: Sequence[Hook] = ()

    @property
    def ops_run(self) -> set[tf.Operation]:
        return set().union(*(self._effects[key].ops for key in self._keys_run))

    @property
    def changing_ops(self) -> set[tf.Operation]:
        """The ops of the runs that have changed the model between steps."""
        return set().union(*self._changing_runs.values())

    def written_by(self, hooks: Sequence[Hook], *, and_forget: bool) -> set[str]:
        """The variables that these hooks have written, or have asked the step to write."""
        names = set().union(*(self._written[id(hook)] for hook in hooks))
        if and_forget:
            self._written.clear()
        return names

    @contextlib.contextmanager
    def watching(self, session: Session) -> Iterator[None]:
        stock_run, thread = session.run, threading.get_ident()

        def run(fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread or fetches is self._own_op:
                return stock_run(fetches, feed_dict, *args, **kwargs)
            effects = self._effects_of(fetches, feed_dict or {})
            feeds_values = bool(feed_dict)
            if effects.draws:
                self._draws[effects.key] += 1
                salt = derive_seed(effects.key, self._draws[effects.key])
                feed_dict = {**(feed_dict or {}), self._graph.salt: salt}
            self._note_changes(effects)
            if feeds_values and self.hook is not None and effects.writes and effects.computes:
                self.note_feed()
            reads = 1
            if self._batch and self._batch.needs_feeding and self._batch.is_read_by(effects.ops):
                is_alone = self._is_chief_hook()
                values = self._batch.read(stock_run, feed_dict or {}, is_alone=is_alone)
                feed_dict = {**self._batch.feeds(values), **(feed_dict or {})}
                reads = self._batch.reads_per_step
            result = stock_run(fetches, feed_dict, *args, **kwargs)
            self._reads.update(effects.readers * reads)
            return result

        def make_callable(fetches: Any, feed_list: Any = None, accept_options: bool = False) -> Any:
            return lambda *values, **options: session.run(
                fetches, dict(zip(feed_list or (), values, strict=True)), **options
            )

        with overriding(session, run=run, make_callable=make_callable):
            yield

    def _is_chief_hook(self) -> bool:
        return any(self.hook is hook for hook in self.chief_hooks)

    def note_request(self, request: SessionRunArgs) -> None:
        """Notes the effects of the fetches that the current hook adds to a step."""
        effects = self._effects_of(request.fetches, {}) if request.fetches is not None else None
        if effects and effects.writes and ancestry.state_writers(effects.ops - self._graph.ops):
            self._note_change()
            self._changing_runs[effects.key] = effects.ops
            self._written[id(self.hook)] |= effects.written
            self._reads.update(set(effects.readers) - {op.name for op in self._graph.readers})

    def note_feed(self) -> None:
        if not self.saves_all_hooks and not isinstance(self.hook, RunHook):
            self._note_inexact("feeds the model, and only an eh.RunHook's state is saved")

    def could_write(self, value: Any) -> bool:
        """Whether `value` is a variable, or an op that changes one."""
        if isinstance(value, tf.Variable):
            return value is not self._graph.global_step
        is_op = isinstance(value, tf.Operation | tf.Tensor)
        return is_op and self._effects_of(value, {}, is_run=False).writes

    def _note_changes(self, effects: _Effects) -> None:
        if effects.writes or effects.readers:
            self._note_change()
        if effects.writes and self.hook is not None:
            self._changing_runs[effects.key] = effects.ops
            self._written[id(self.hook)] |= effects.written
        if effects.restarts_input and self.hook is not None:
            self._note_inexact("starts the training input anew; repeat the Dataset instead")

    def _note_change(self) -> None:
        self.changes += 1
        self.changing_hooks.add(id(self.hook))
        if self.hook is not None and stock_hooks.has_clock_timer(self.hook):
            self._note_inexact("changes the run by the clock; give its timer every_steps")

    def _note_inexact(self, action: str) -> None:
        cause = f"the hook {type(self.hook).__name__} {action}"
        if cause not in self.inexact_causes:
            self.inexact_causes.append(cause)

    def _effects_of(self, fetches: Any, feeds: Any, *, is_run: bool = True) -> _Effects:
        fetched, fed = self._ops_of(fetches), self._ops_of(list(feeds))
        key = (*sorted(op.name for op in fetched), "", *sorted(op.name for op in fed))
        if is_run:
            self._keys_run.add(key)
        if key not in self._effects:
            ops = ancestry.ancestors(fetched, stop_at=fed) - fed
            writes = bool(ancestry.state_writers(ops))
            readers = {op for op in ops if ancestry.reads_input(op)}
            # A hook that only looks at an input of its own has no part in the result.
            readers = readers if writes else readers & self._graph.ops
            restarted = {op.inputs[1].op for op in ops if op.type == "MakeIterator"}
            self._effects[key] = _Effects(
                key=format(derive_seed(key), "x"),
                draws=self._graph.salt.op in ops,
                writes=writes or bool(restarted & self._graph.ops),
                written={variable.name for variable in ancestry.writers(ops)},
                computes=not all(op.type.startswith(_STORING) for op in ops),
                readers=[op.name for op in readers],
                restarts_input=bool(restarted & self._graph.ops),
                ops=ops,
            )
        return self._effects[key]

    def _ops_of(self, structure: Any) -> set[tf.Operation]:
        ops = set()
        for fetch in tf.nest.flatten(structure, expand_composites=True):
            with contextlib.suppress(KeyError, TypeError, ValueError):  # The session will say why.
                element = self._graph.loss.graph.as_graph_element(fetch)
                ops.add(ancestry.op_of(element))
        return ops

    def save(self, session: Session, folder: CheckpointFolder) -> None:
        if self._draws:
            folder.write_json(_FILE, self._draws)

    def restore(self, session: Session, folder: CheckpointFolder) -> None:
        self._draws = collections.Counter(folder.read_json(_FILE))
