"""Helpers tell a `BasicDecoder` what a step has chosen, and what to feed to the next one."""

import abc
from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf1.contrib.seq2seq.tensors import (
    embedding_function,
    of_rank,
    swap_batch_and_time,
    where_rows,
)

v1 = tf.compat.v1
# Which rows have finished, the next inputs, and the next state.
Next = tuple[tf.Tensor, Any, Any]


class Helper(abc.ABC):
    @property
    @abc.abstractmethod
    def batch_size(self) -> Any: ...

    @property
    @abc.abstractmethod
    def sample_ids_shape(self) -> tf.TensorShape: ...

    @property
    @abc.abstractmethod
    def sample_ids_dtype(self) -> tf.DType: ...

    @abc.abstractmethod
    def initialize(self, name: str | None = None) -> tuple[tf.Tensor, Any]:
        """Returns which rows have finished already, and the first inputs."""

    @abc.abstractmethod
    def sample(self, time: Any, outputs: Any, state: Any, name: str | None = None) -> tf.Tensor: ...

    @abc.abstractmethod
    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: str | None = None
    ) -> Next: ...


class _KnownSizes(Helper):
    """A helper whose sizes are attributes. By default, it samples the best id of each row."""

    _batch_size: Any = None
    _sample_ids_shape = tf.TensorShape([])
    _sample_ids_dtype = tf.int32

    @property
    def batch_size(self) -> Any:
        if self._batch_size is None:
            raise ValueError("This helper's batch_size is known only after `initialize`.")
        return self._batch_size

    @property
    def sample_ids_shape(self) -> tf.TensorShape:
        return self._sample_ids_shape

    @property
    def sample_ids_dtype(self) -> tf.DType:
        return self._sample_ids_dtype

    def sample(self, time: Any, outputs: Any, state: Any = None, name: Any = None) -> tf.Tensor:
        return tf.argmax(outputs, axis=-1, output_type=tf.int32)


class CustomHelper(_KnownSizes):
    def __init__(
        self,
        initialize_fn: Any,
        sample_fn: Any,
        next_inputs_fn: Any,
        sample_ids_shape: Any = None,
        sample_ids_dtype: Any = None,
    ) -> None:
        self._initialize_fn, self._sample_fn = initialize_fn, sample_fn
        self._next_inputs_fn = next_inputs_fn
        self._sample_ids_shape = tf.TensorShape(sample_ids_shape or [])
        self._sample_ids_dtype = sample_ids_dtype or tf.int32

    def initialize(self, name: str | None = None) -> tuple[tf.Tensor, Any]:
        finished, inputs = self._initialize_fn()
        self._batch_size = tf.size(finished)
        return finished, inputs

    def sample(self, time: Any, outputs: Any, state: Any = None, name: Any = None) -> tf.Tensor:
        return self._sample_fn(time=time, outputs=outputs, state=state)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: str | None = None
    ) -> Next:
        return self._next_inputs_fn(time=time, outputs=outputs, state=state, sample_ids=sample_ids)


class _Steps:
    """A sequence that a loop reads one step at a time."""

    def __init__(self, inputs: Any, time_major: bool) -> None:
        def unstacked(value: Any) -> tf.TensorArray:
            steps = tf.convert_to_tensor(value)
            steps = steps if time_major else swap_batch_and_time(steps)
            # A step of zeros at the end serves the read that follows the last step.
            shape = steps.shape[1:]
            steps = tf.concat(
                [steps, tf.zeros([1, *tf.unstack(tf.shape(steps))[1:]], steps.dtype)], 0
            )
            array = tf.TensorArray(steps.dtype, size=tf.shape(steps)[0], element_shape=shape)
            return array.unstack(steps)

        self._arrays = tf.nest.map_structure(unstacked, inputs)

    def read(self, time: Any) -> Any:
        return tf.nest.map_structure(lambda array: array.read(time), self._arrays)

    def check_length(self, length: tf.Tensor) -> tf.Operation:
        return v1.assert_less(
            length,
            tf.nest.flatten(self._arrays)[0].size(),
            message="A sequence_length is greater than the number of steps in the inputs.",
        )


class TrainingHelper(_KnownSizes):
    """Feeds the given inputs, whatever the decoder has chosen."""

    def __init__(
        self, inputs: Any, sequence_length: Any, time_major: bool = False, name: str | None = None
    ) -> None:
        with v1.name_scope(name, "TrainingHelper"):
            self._inputs, self._steps = inputs, _Steps(inputs, time_major)
            self._sequence_length = of_rank(1, sequence_length, "sequence_length")
            self._batch_size = tf.size(self._sequence_length)

    @property
    def inputs(self) -> Any:
        return self._inputs

    @property
    def sequence_length(self) -> tf.Tensor:
        return self._sequence_length

    def initialize(self, name: str | None = None) -> tuple[tf.Tensor, Any]:
        longest = tf.cast(tf.reduce_max(self._sequence_length), tf.int32)
        with tf.control_dependencies([self._steps.check_length(longest)]):
            return self._at(tf.constant(0))

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: str | None = None
    ) -> Next:
        return (*self._at(time + 1), state)

    def _at(self, time: Any) -> tuple[tf.Tensor, Any]:
        finished = tf.cast(self._sequence_length, tf.int32) <= time
        is_over = tf.reduce_all(finished)
        inputs = tf.nest.map_structure(
            lambda step: tf.where(is_over, tf.zeros_like(step), step), self._steps.read(time)
        )
        return finished, inputs


class ScheduledEmbeddingTrainingHelper(TrainingHelper):
    """Feeds some rows an id drawn from their outputs. The other rows' sample is -1."""

    def __init__(
        self,
        inputs: Any,
        sequence_length: Any,
        embedding: Any,
        sampling_probability: Any,
        time_major: bool = False,
        seed: int | None = None,
        scheduling_seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(inputs, sequence_length, time_major, name)
        self._embedding_fn = embedding_function(embedding)
        self._sampling_probability = sampling_probability
        self._seed, self._scheduling_seed = seed, scheduling_seed

    def sample(self, time: Any, outputs: Any, state: Any = None, name: Any = None) -> tf.Tensor:
        is_drawn = _flip(self.batch_size, self._sampling_probability, self._scheduling_seed)
        return tf.where(is_drawn, _draw(outputs, self._seed), -1)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: str | None = None
    ) -> Next:
        finished, given = self._at(time + 1)
        is_drawn = (sample_ids >= 0) & ~tf.reduce_all(finished)
        drawn = self._embedding_fn(tf.maximum(sample_ids, 0))
        return finished, where_rows(is_drawn, drawn, given), state


class ScheduledOutputTrainingHelper(TrainingHelper):
    """Feeds some rows their own outputs. The sample is 1 for those rows, and 0 for the others."""

    def __init__(
        self,
        inputs: Any,
        sequence_length: Any,
        sampling_probability: Any,
        time_major: bool = False,
        seed: int | None = None,
        next_inputs_fn: Any = None,
        auxiliary_inputs: Any = None,
        name: str | None = None,
    ) -> None:
        self._auxiliary = None
        if auxiliary_inputs is not None:
            self._auxiliary = _Steps(auxiliary_inputs, time_major)
            inputs = tf.concat([inputs, auxiliary_inputs], axis=-1)
        super().__init__(inputs, sequence_length, time_major, name)
        self._sampling_probability, self._seed = sampling_probability, seed
        self._next_inputs_fn = next_inputs_fn

    def sample(self, time: Any, outputs: Any, state: Any = None, name: Any = None) -> tf.Tensor:
        return tf.cast(_flip(self.batch_size, self._sampling_probability, self._seed), tf.int32)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: str | None = None
    ) -> Next:
        finished, given = self._at(time + 1)
        is_own = (sample_ids > 0) & ~tf.reduce_all(finished)
        own = outputs
        if self._next_inputs_fn is not None:
            # The function sees only the chosen rows, which matters if it normalizes over them.
            rows = tf.cast(tf.where(is_own), tf.int32)
            chosen = self._next_inputs_fn(tf.gather_nd(outputs, rows))
            shape = tf.concat([[self.batch_size], tf.shape(chosen)[1:]], 0)
            own = tf.scatter_nd(rows, chosen, shape)
        if self._auxiliary is not None:
            own = tf.concat([own, self._auxiliary.read(time + 1)], axis=-1)
        return finished, where_rows(is_own, own, given), state


class GreedyEmbeddingHelper(_KnownSizes):
    """Feeds each row the embedding of its best id, until that is `end_token`."""

    def __init__(self, embedding: Any, start_tokens: Any, end_token: Any) -> None:
        self._embedding_fn = embedding_function(embedding)
        self._start_tokens = of_rank(1, start_tokens, "start_tokens", tf.int32)
        self._end_token = of_rank(0, end_token, "end_token", tf.int32)
        self._batch_size = tf.size(self._start_tokens)
        self._start_inputs = self._embedding_fn(self._start_tokens)

    def initialize(self, name: str | None = None) -> tuple[tf.Tensor, Any]:
        return tf.fill([self._batch_size], False), self._start_inputs

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: str | None = None
    ) -> Next:
        finished = tf.equal(sample_ids, self._end_token)
        # The end token may have no embedding, so the last step doesn't look one up.
        inputs = v1.cond(
            tf.reduce_all(finished),
            lambda: self._start_inputs,
            lambda: self._embedding_fn(sample_ids),
        )
        return finished, inputs, state


class SampleEmbeddingHelper(GreedyEmbeddingHelper):
    """Draws each id from the softmax of the outputs."""

    def __init__(
        self,
        embedding: Any,
        start_tokens: Any,
        end_token: Any,
        softmax_temperature: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(embedding, start_tokens, end_token)
        self._softmax_temperature, self._seed = softmax_temperature, seed

    def sample(self, time: Any, outputs: Any, state: Any = None, name: Any = None) -> tf.Tensor:
        temperature = self._softmax_temperature
        return _draw(outputs if temperature is None else outputs / temperature, self._seed)


class InferenceHelper(_KnownSizes):
    def __init__(
        self,
        sample_fn: Any,
        sample_shape: Any,
        sample_dtype: Any,
        start_inputs: Any,
        end_fn: Any,
        next_inputs_fn: Any = None,
    ) -> None:
        self._sample_fn, self._end_fn, self._next_inputs_fn = sample_fn, end_fn, next_inputs_fn
        self._sample_ids_shape, self._sample_ids_dtype = tf.TensorShape(sample_shape), sample_dtype
        self._start_inputs = tf.convert_to_tensor(start_inputs)
        self._batch_size = tf.shape(self._start_inputs)[0]

    def initialize(self, name: str | None = None) -> tuple[tf.Tensor, Any]:
        return tf.fill([self._batch_size], False), self._start_inputs

    def sample(self, time: Any, outputs: Any, state: Any = None, name: Any = None) -> tf.Tensor:
        return self._sample_fn(outputs)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: str | None = None
    ) -> Next:
        inputs = sample_ids if self._next_inputs_fn is None else self._next_inputs_fn(sample_ids)
        return self._end_fn(sample_ids), inputs, state


def _flip(rows: Any, probability: Any, seed: int | None) -> tf.Tensor:
    return tf.random.uniform([rows], seed=seed) < tf.cast(probability, tf.float32)


def _draw(logits: tf.Tensor, seed: int | None) -> tf.Tensor:
    return tf.random.categorical(logits, 1, dtype=tf.int32, seed=seed)[:, 0]
