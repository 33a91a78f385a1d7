"""`dynamic_decode`, which runs a decoder until each row has finished, and the plain decoder."""

import abc
import contextlib
from typing import Any, NamedTuple

import tensorflow as tf

from estimator_harness.compat.tf1.contrib.seq2seq import tensors
from estimator_harness.compat.tf1.contrib.seq2seq.helpers import Helper

v1 = tf.compat.v1
_map = tf.nest.map_structure


class Decoder(abc.ABC):
    @property
    def batch_size(self) -> Any:
        raise NotImplementedError

    @property
    def output_size(self) -> Any:
        raise NotImplementedError

    @property
    def output_dtype(self) -> Any:
        raise NotImplementedError

    @property
    def tracks_own_finished(self) -> bool:
        """Whether `step` remembers what has finished, as it must if it reorders the rows."""
        return False

    @abc.abstractmethod
    def initialize(self, name: str | None = None) -> tuple[tf.Tensor, Any, Any]:
        """Returns which rows have finished already, the first inputs, and the first state."""

    @abc.abstractmethod
    def step(self, time: Any, inputs: Any, state: Any, name: str | None = None) -> tuple[Any, ...]:
        """Returns the outputs, the next state, the next inputs, and which rows have finished."""

    def finalize(self, outputs: Any, final_state: Any, sequence_lengths: Any) -> tuple[Any, Any]:
        raise NotImplementedError


class BasicDecoderOutput(NamedTuple):
    rnn_output: Any
    sample_id: Any


class BasicDecoder(Decoder):
    def __init__(
        self, cell: Any, helper: Helper, initial_state: Any, output_layer: Any = None
    ) -> None:
        tensors.check_cell(cell)
        if not isinstance(helper, Helper):
            raise TypeError(f"`helper` must be a Helper, but is {helper!r}.")
        self._cell, self._helper = cell, helper
        self._initial_state, self._output_layer = initial_state, output_layer

    @property
    def batch_size(self) -> Any:
        return self._helper.batch_size

    def _rnn_output_size(self) -> Any:
        return tensors.output_size(self._cell, self._output_layer)

    @property
    def output_size(self) -> Any:
        return BasicDecoderOutput(self._rnn_output_size(), self._helper.sample_ids_shape)

    @property
    def output_dtype(self) -> Any:
        dtype = tf.nest.flatten(self._initial_state)[0].dtype
        dtypes = _map(lambda _: dtype, self._rnn_output_size())
        return BasicDecoderOutput(dtypes, self._helper.sample_ids_dtype)

    def initialize(self, name: str | None = None) -> tuple[tf.Tensor, Any, Any]:
        return (*self._helper.initialize(), self._initial_state)

    def step(self, time: Any, inputs: Any, state: Any, name: str | None = None) -> tuple[Any, ...]:
        with v1.name_scope(name, "BasicDecoderStep"):
            outputs, state = self._cell(inputs, state)
            if self._output_layer is not None:
                outputs = self._output_layer(outputs)
            ids = self._helper.sample(time=time, outputs=outputs, state=state)
            finished, inputs, state = self._helper.next_inputs(
                time=time, outputs=outputs, state=state, sample_ids=ids
            )
        return BasicDecoderOutput(outputs, ids), state, inputs, finished


class _Progress(NamedTuple):
    time: tf.Tensor
    # A TensorArray for each of the decoder's outputs.
    written: Any
    state: Any
    inputs: Any
    finished: tf.Tensor
    lengths: tf.Tensor


def dynamic_decode(
    decoder: Decoder,
    output_time_major: bool = False,
    impute_finished: bool = False,
    maximum_iterations: Any = None,
    parallel_iterations: int = 32,
    swap_memory: bool = False,
    scope: Any = None,
) -> tuple[Any, Any, tf.Tensor]:
    """Returns the outputs of all steps, the last state, and the length of each row.

    With `impute_finished`, a row that has finished gives zeros and keeps its state.
    """
    if not isinstance(decoder, Decoder):
        raise TypeError(f"`decoder` must be a Decoder, but is {decoder!r}.")

    def advance(*values: Any) -> _Progress:
        before = _Progress(*values)
        outputs, state, inputs, finished = decoder.step(before.time, before.inputs, before.state)
        if not decoder.tracks_own_finished:
            finished = tf.logical_or(finished, before.finished)
        if impute_finished:
            outputs = _map(lambda new: v1.where(before.finished, tf.zeros_like(new), new), outputs)
            state = _map(lambda *pair: _kept(before.finished, *pair), before.state, state)
        written = _map(lambda array, new: array.write(before.time, new), before.written, outputs)
        lengths = tf.where(before.finished, before.lengths, before.time + 1)
        return _Progress(before.time + 1, written, state, inputs, finished, lengths)

    with v1.variable_scope(scope, "decoder"):
        finished, inputs, state = decoder.initialize()
        if maximum_iterations is not None:
            maximum_iterations = tensors.of_rank(
                0, maximum_iterations, "maximum_iterations", tf.int32
            )
            finished = tf.logical_or(finished, maximum_iterations <= 0)
        lengths = tf.zeros_like(finished, tf.int32)
        first = _Progress(tf.constant(0), _empty_arrays(decoder), state, inputs, finished, lengths)
        last = _Progress(
            *v1.while_loop(
                lambda *values: ~tf.reduce_all(_Progress(*values).finished),
                lambda *values: tuple(advance(*values)),
                tuple(first),
                parallel_iterations=parallel_iterations,
                swap_memory=swap_memory,
                maximum_iterations=maximum_iterations,
            )
        )
        outputs, state = _map(lambda array: array.stack(), last.written), last.state
        with contextlib.suppress(NotImplementedError):
            outputs, state = decoder.finalize(outputs, state, last.lengths)
        if not output_time_major:
            outputs = _map(tensors.swap_batch_and_time, outputs)
    return outputs, state, last.lengths


def _kept(finished: tf.Tensor, old: Any, new: Any) -> Any:
    has_rows = not isinstance(old, tf.TensorArray) and old.shape.rank != 0
    return tensors.where_rows(finished, old, new) if has_rows else new


def _empty_arrays(decoder: Decoder) -> Any:
    rows = tf.get_static_value(tf.convert_to_tensor(decoder.batch_size))

    def empty(size: Any, dtype: tf.DType) -> tf.TensorArray:
        shape = None if tf.is_tensor(size) else tf.TensorShape([rows]).concatenate(size)
        return tf.TensorArray(dtype, size=0, dynamic_size=True, element_shape=shape)

    return _map(empty, decoder.output_size, decoder.output_dtype)
