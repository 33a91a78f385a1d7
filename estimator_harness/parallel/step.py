"""Runs each step on slices where that gives one worker's result, and otherwise on whole batches."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private import graph_edits
from estimator_harness.compat.tf_types import Session
from estimator_harness.errors import UsageError
from estimator_harness.graphs import ancestry, provenance
from estimator_harness.logs import logger
from estimator_harness.parallel.check import Check, Unverifiable
from estimator_harness.parallel.global_batch import BatchValues, Feeds, GlobalBatch
from estimator_harness.parallel.hook_fetches import HookFetches
from estimator_harness.parallel.layouts import Rows
from estimator_harness.parallel.plan import CannotSplit
from estimator_harness.parallel.split_graph import Element, Proposal, SplitGraph
from estimator_harness.parallel.tasks import BATCH, Exchange

CHECK_EVERY = 500
# Each round of exchanges is another pass over an accumulated batch. Batch norm takes three.
_MAX_PASSES = 5
_FILE = "split.json"


class ParallelStep:
    def __init__(
        self,
        batch: GlobalBatch,
        collective: Collective,
        *,
        model_ops: Sequence[tf.Operation],
        step: Sequence[Element],
        summary: tf.Tensor | None,
        accumulate_steps: int,
        compress: bool,
        first_step: int,
    ) -> None:
        """`step` has the loss, and then whatever else each step runs."""
        self._batch = batch
        self._collective = collective
        self._loss = step[0]
        self._accumulate_steps = accumulate_steps
        self._compress = compress
        self._first_step = first_step
        self._plain_ops = ancestry.ancestors(step)
        # Why every worker computes each whole batch, if it does.
        self._cause: str | None = None
        self._twins: dict[Element, Element] = {}
        self._firsts: dict[tuple[Element, ...], list[tf.Tensor]] = {}
        self._check: Check | None = None
        self._is_checkable = self._needs_check = True
        try:
            self._split = SplitGraph(batch, model_ops, step)
            self._proposal = self._split.propose(accumulates=accumulate_steps > 1)
            self._build(step, summary)
            cause = None
        except CannotSplit as error:
            cause = str(error)
        except UsageError:
            raise
        except Exception as error:  # The plain graph is right whatever has gone wrong here.
            cause = f"its graph could not be built for slices ({error!r:.200})"
        self._agree(cause)

    def _build(self, step: Sequence[Element], summary: tf.Tensor | None) -> None:
        split = self._split
        proposal = self._proposal
        if not proposal.split_share:
            raise CannotSplit(proposal.obstacle)
        if self._accumulate_steps > 1:
            _check_can_accumulate(proposal)
        split.build(
            proposal,
            self._collective,
            accumulate_steps=self._accumulate_steps,
            compress=self._compress,
        )
        self._twins = {element: split.twin(split.part(element)) for element in step}
        self._hook_fetches = HookFetches(self._loss.graph, split, self._collective)
        if summary is None or summary.op not in split.flat:
            return
        if split.can_add([split.part(summary)]):
            split.add([split.part(summary)])
            self._twins[summary] = split.twin(split.part(summary))
        elif ancestry.state_writers(ancestry.ancestors([summary])):  # They would run twice.
            raise CannotSplit("a summary needs all rows inside a tf.cond or a loop")

    def _agree(self, cause: str | None) -> None:
        """Makes all workers use whole batches if one has a cause to, or their graphs differ."""
        outline = None
        if not cause:
            exchanges = self._proposal.exchanges
            outline = [(exchange.node.origin.name, exchange.value.name) for exchange in exchanges]
        everyone = self._collective.all_gather_object("plan", (cause, outline))
        cause = next((their_cause for their_cause, _ in everyone if their_cause), None)
        if cause is None and any(other != outline for _, other in everyone):
            cause = "the workers have built different graphs"
        if cause:
            self._keep_whole(cause)
        elif self._proposal.split_share < 0.5:
            logger.warning(
                "Most of each step is computed on the whole batch, because %s. The result is that "
                "of one worker, and comes little sooner.",
                self._proposal.obstacle,
            )

    def _keep_whole(self, cause: str) -> None:
        self._cause = cause
        if self._collective.size > 1:
            logger.warning(
                "Every worker computes each whole batch, because %s. The result is that of one "
                "worker, and comes no sooner.",
                cause,
            )
        else:
            logger.warning(
                "Each step computes its whole batch at once, because %s. The result is the "
                "same, and accumulate_steps saves no memory.",
                cause,
            )

    @property
    def is_split(self) -> bool:
        return self._cause is None

    @property
    def split_share(self) -> float:
        """The share of the step's products and convolutions that run on slices."""
        return self._proposal.split_share if self.is_split else 0.0

    @property
    def rounds(self) -> int:
        """How many exchanges of a step wait for each other."""
        return len(self._proposal.rounds) - 1 if self.is_split else 0

    def expect_hooks(self) -> None:
        """Call it before the session is made, if any worker's hooks look at steps."""
        if self.is_split:
            self._hook_fetches.reserve()

    def twin(self, element: Any) -> Any:
        """What a step runs for a part of the plain step."""
        is_element = isinstance(element, tf.Tensor | tf.Operation)
        return self._twins.get(element, element) if self.is_split and is_element else element

    def has_batch_in_graph(self, step: int) -> bool:
        """Whether the step's twins can simply be run, if no worker has hooks."""
        is_fed = self._batch.needs_feeding and not (self.is_split and self._batch.runs_on_own_rows)
        return not (is_fed or self._is_due(step))

    def _is_due(self, step: int) -> bool:
        # This goes by the step's number, since a step that is fed may differ in its last bit.
        is_turn = self._needs_check or (step - self._first_step) % CHECK_EVERY == 0
        return is_turn and (self._batch.is_readable or self._batch.needs_feeding)

    def run(
        self,
        session: Session,
        step: int,
        fetches: Mapping[str, Any],
        hook_fetches: Any = None,
        feeds: Feeds | None = None,
        reading: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        **arguments: Any,
    ) -> tuple[dict[str, Any], Any]:
        """Returns the values of both kinds of fetches.

        If any worker has hooks, all must give `hook_fetches`. `reading` is entered around the read
        of a batch that is then fed.
        """
        feeds = dict(feeds or {})
        agreed: tuple[list[Element], dict[str, Element]] | None = [], {}
        if self.is_split and hook_fetches is not None:
            agreed = self._hook_fetches.agree(hook_fetches, feeds)
        if not self.has_batch_in_graph(step) or (agreed is None and self._batch.needs_feeding):
            with reading():
                values = self._batch.read(session.run, feeds)
            if self._is_due(step):
                self._run_check(session, values, feeds if agreed else None)
            feeds = {**self._batch.feeds(values), **feeds}
        others, aliases = agreed if agreed and self.is_split else ([], {})
        if agreed and self.is_split:
            fetches = {name: self.twin(fetch) for name, fetch in fetches.items()}
            feeds.update(self._computed_first(session, [*others, *fetches.values()], feeds))
        with graph_edits.aliased(session.graph, aliases):
            results = session.run([fetches, hook_fetches or {}, others], feeds, **arguments)
        return results[0], results[1]

    def _computed_first(self, session: Session, fetches: list[Any], feeds: Feeds) -> Feeds:
        key = tuple(fetch for fetch in fetches if isinstance(fetch, tf.Tensor | tf.Operation))
        if key not in self._firsts:
            self._firsts[key] = self._split.to_compute_first(key)
        firsts = self._firsts[key]
        return dict(zip(firsts, session.run(firsts, feeds), strict=True)) if firsts else {}

    def _run_check(self, session: Session, values: BatchValues, feeds: Feeds | None) -> None:
        """Compares slices with the whole batch. `feeds` is None if the step is plain anyway."""
        self._needs_check = False
        self._batch.check_is_same(values)
        if not self.is_split or feeds is None:
            return
        if self._differ_in_length(values):
            self._keep_whole("the tensors of a batch differ in their numbers of rows")
            return
        start = time.monotonic()
        is_first = self._check is None
        if is_first and self._is_checkable:
            self._make_check()
        if self._check and (cause := self._check.mismatch(session, values, feeds)):
            self._keep_whole(cause)
        elif self._check and self._check.has_passed and is_first:
            seconds = time.monotonic() - start
            logger.info("Slices have passed their first check, in %.2f s.", seconds)

    def _differ_in_length(self, values: BatchValues) -> bool:
        lengths = set()
        for (tensor, *_), (array, *_) in zip(self._batch.tensors, values.whole, strict=True):
            rows = self._proposal.plan.facts[self._split.flat.value(tensor)].layout
            if isinstance(rows, Rows) and rows.partition.rows == BATCH:
                lengths.add(array.shape[rows.axis])
        return len(lengths) > 1

    def _make_check(self) -> None:
        try:
            with graph_edits.adding_ops(self._loss.graph):
                self._check = Check(
                    self._batch,
                    self._split,
                    self._proposal,
                    self._loss,
                    self._collective,
                    step_ops=self._plain_ops,
                    slices=self._collective.size * self._accumulate_steps,
                    is_compressed=self._compress,
                )
        except Unverifiable as place:
            self._is_checkable = False
            logger.info("Slices are not compared with whole batches: %s can't run twice.", place)

    def save(self, session: Session, folder: Any) -> None:
        slices = [self._collective.size, self._accumulate_steps]
        folder.write_json(_FILE, {"slices": slices, "cause": self._cause})

    def restore(self, session: Session, folder: Any) -> None:
        """Restores what the checks so far have decided, so that a resumed run goes on alike."""
        saved = folder.read_json(_FILE)
        is_known = saved.get("slices") == [self._collective.size, self._accumulate_steps]
        is_known, cause = self._collective.broadcast_object("split", (is_known, saved.get("cause")))
        self._needs_check = not is_known
        if is_known and cause and self.is_split:
            self._keep_whole(cause)


def _check_can_accumulate(proposal: Proposal) -> None:
    nested = [exchange for exchange in proposal.exchanges if exchange.node.is_nested]
    if nested:
        raise UsageError(
            f"accumulate_steps computes a batch in parts, but {_place(nested[0])} needs all its "
            "rows, or takes gradients, inside a tf.cond or a loop. Do that outside, or leave "
            "accumulate_steps at 1."
        )
    if len(proposal.rounds) - 1 > _MAX_PASSES:
        raise UsageError(
            f"accumulate_steps computes a batch in parts, but {_place(proposal.exchanges[0])} and "
            "what follows need all its rows time and again, as layers of batch norm do. That "
            f"would take {len(proposal.rounds) - 1} passes over each batch. Leave accumulate_steps "
            "at 1, or use layer normalization."
        )


def _place(exchange: Exchange) -> str:
    return provenance.user_line(exchange.node.origin)
