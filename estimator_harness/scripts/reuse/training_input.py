"""What the input_fn of one call of `train` has built, before the model_fn adds to that graph."""

import functools
import re
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import datasets, op_facts, seeds
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.graphs import ancestry, file_reads, identity, random_ops
from estimator_harness.scripts.reuse import input_graph

# These keep state that starting the iterator anew does not reset.
_OUTSIDE_THE_ITERATOR = re.compile("PyFunc|GeneratorDataset|Snapshot|Queue|Reader|Mutable")


class TrainingInput:
    def __init__(self, source: ModelInput) -> None:
        self.source, self.graph = source, tf.compat.v1.get_default_graph()
        self._ops = self.graph.get_operations()
        self._signature = input_graph.signature((source.features, source.labels))
        datasets_with_seeds = (op for op in self._ops if op.type.startswith(seeds.SEEDED_DATASETS))
        unseeded = [op for op in datasets_with_seeds if seeds.is_unseeded(op.node_def)]
        self._seed_ops = ancestry.ancestors(t for op in unseeded for t in seeds.of_dataset(op))
        # An unseeded shuffle has others in each call, so they are fed to a graph that is kept.
        self.seeds = [op.outputs[0] for op in self._ops if op in self._seed_ops and not op.inputs]
        self.can_restart = self._can_restart()

    def _can_restart(self) -> bool:
        if self.source.dataset is None or datasets.is_eager_dataset(self.source.dataset):
            return False
        types, pipeline = (
            ancestry.op_types(self._ops),
            ancestry.ancestors([self.source.initializer]),
        )
        caches = (op for op in self._ops if op.type.startswith("CacheDataset"))
        inner = (node for op in self._ops for node in op_facts.nodes_in_functions(op))
        inner_seeded = (node for node in inner if node.op.startswith(seeds.SEEDED_DATASETS))
        return (
            input_graph.hands_over_nothing_else()
            and not any(map(_OUTSIDE_THE_ITERATOR.search, types))
            and not any(map(random_ops.is_random, types))
            and not any(map(ancestry.has_hidden_state, types))
            and not any(map(seeds.is_unseeded, inner_seeded))  # Whose seeds can't be fed.
            and sum(map(ancestry.reads_input, self._ops)) == 1
            and all(tf.get_static_value(op.inputs[1]) == b"" for op in caches)
            and all(seed.op.type == "Const" for seed in self.seeds)
            and not file_reads.may_go_stale(self._ops, fed=pipeline)
        )

    @functools.cached_property
    def causes(self) -> list[Any]:
        """Equal for two inputs that differ in `seeds` alone. A model's seeds count the ops."""
        digest = identity.of(op for op in self._ops if op not in self._seed_ops).digest
        return [digest, self._signature, [op.name for op in self._ops]]
