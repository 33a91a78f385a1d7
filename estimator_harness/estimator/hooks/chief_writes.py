"""Gives all workers what a hook on rank 0 alone has written, as parameter servers would."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.tf_types import Hook, Session, SessionRunContext, Variable
from estimator_harness.estimator.hooks.hook_session import HookSession
from estimator_harness.gradients.gradient_path import is_shard


class ChiefWrites(tf.compat.v1.train.SessionRunHook):
    """Every worker runs it straight after `hooks`, so that the later ones see the same model."""

    def __init__(
        self,
        hooks: Sequence[Hook],
        variables: Sequence[Variable],
        watcher: HookSession,
        collective: Collective,
    ) -> None:
        self._hooks, self._watcher, self._collective = hooks, watcher, collective
        self._variables = {v.op.name: v for v in variables if not is_shard(v)}

    def before_run(self, context: SessionRunContext) -> None:
        self._share(context.session, is_step_done=False)

    def after_run(self, context: SessionRunContext, values: object) -> None:
        self._share(context.session, is_step_done=True)

    def _share(self, session: Session, *, is_step_done: bool) -> None:
        values: dict[str, Any] = {}
        if self._collective.rank == 0:
            written = self._watcher.written_by(self._hooks, and_forget=is_step_done)
            names = sorted(written & self._variables.keys())
            values = session.run({name: self._variables[name] for name in names}) if names else {}
        values = self._collective.broadcast_object("chief's writes", values)
        if self._collective.rank and values:
            loaders = {name: self._variables[name].initializer for name in values}
            feeds = {loaders[name].inputs[1]: value for name, value in values.items()}
            session.run(list(loaders.values()), feeds)
