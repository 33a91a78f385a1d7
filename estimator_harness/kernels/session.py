"""Makes a session run native kernels, for whatever it is asked to fetch."""

import os
import re
import threading
from collections.abc import Collection, Hashable, Iterable, Sequence

import tensorflow as tf

from estimator_harness.cluster import environment
from estimator_harness.compat.private import hidden_ops, sessions
from estimator_harness.compat.tf_types import Session
from estimator_harness.kernels import library, plan, twin
from estimator_harness.kernels.twin import Twin

_MEMBER = re.compile(r"Member (\d+): ")


def use_if_worthwhile(session: Session, ops: Iterable[tf.Operation]) -> None:
    if plan.is_worthwhile(ops):
        use_in(session)


def use_in(session: Session) -> None:
    """Leaves the session as it is if the kernels can't serve it."""
    can_change = sessions.takes_new_ops(session) and len(session.list_devices()) == 1
    if can_change and library.cause_not_to_run() is None:
        sessions.redirect(session, _NativeRuns(_threads(session)))


def _threads(session: Session) -> int:
    given = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    from_environment = int(given) if given.isdecimal() else 0
    return sessions.intra_op_threads(session) or from_environment or environment.core_count()


class _NativeRuns:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._twins: dict[Hashable, Twin | None] = {}
        self._origins: dict[str, list[str]] = {}
        self._lock = threading.Lock()  # Queue runners use the session from their own threads.

    def fetches_for(
        self,
        targets: Sequence[tf.Operation],
        tensors: Sequence[tf.Tensor],
        fed: Collection[str],
        is_inline: bool = False,
    ) -> tuple[Sequence[tf.Operation], Sequence[tf.Tensor]]:
        key = tuple(map(id, targets)), tuple(map(id, tensors)), frozenset(fed), is_inline
        if key not in self._twins:
            with self._lock:
                if key not in self._twins:
                    self._twins[key] = self._twin(targets, tensors, key[2], is_inline)
        found = self._twins[key]
        return (found.targets, found.tensors) if found else (targets, tensors)

    def _twin(
        self,
        targets: Sequence[tf.Operation],
        tensors: Sequence[tf.Tensor],
        fed: Collection[str],
        is_inline: bool = False,
    ) -> Twin | None:
        try:
            planned = plan.make([*targets, *tensors], fed, self._threads)
            built = twin.build(planned, targets, tensors, fed, self._threads, is_inline=is_inline)
        except plan.NoPlan:
            return None
        self._origins.update(built.origins)
        return built

    def original_message(self, message: str) -> str:
        """Puts the model's own ops into an error's message."""
        member = _MEMBER.search(message)
        for name, origins in self._origins.items() if member else ():
            if member and re.search(rf"{name}\b", message):
                message = message.replace(member[0], "", 1)
                message = re.sub(rf"{name}\b", origins[int(member[1])], message)
        return hidden_ops.without_scopes(message)
