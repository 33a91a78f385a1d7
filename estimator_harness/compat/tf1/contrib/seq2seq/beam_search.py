"""Beam search. Its tensors are [batch, beam, ...], and the cell gets [batch * beam, ...]."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from estimator_harness.compat.tf1.contrib.seq2seq import tensors
from estimator_harness.compat.tf1.contrib.seq2seq.attention_wrapper import AttentionWrapperState
from estimator_harness.compat.tf1.contrib.seq2seq.decoders import Decoder
from estimator_harness.compat.tf1.contrib.seq2seq.functions import gather_tree

v1 = tf.compat.v1
_map = tf.nest.map_structure


class BeamSearchDecoderState(NamedTuple):
    cell_state: Any
    log_probs: Any
    finished: Any
    lengths: Any
    accumulated_attention_probs: Any


class BeamSearchDecoderOutput(NamedTuple):
    scores: Any
    predicted_ids: Any
    parent_ids: Any


class FinalBeamSearchDecoderOutput(NamedTuple):
    predicted_ids: Any
    beam_search_decoder_output: Any


class BeamSearchDecoder(Decoder):
    """`initial_state`, and any memory, must have been repeated with `tile_batch`."""

    def __init__(
        self,
        cell: Any,
        embedding: Any,
        start_tokens: Any,
        end_token: Any,
        initial_state: Any,
        beam_width: int,
        output_layer: Any = None,
        length_penalty_weight: Any = 0.0,
        coverage_penalty_weight: Any = 0.0,
        reorder_tensor_arrays: bool = True,
    ) -> None:
        tensors.check_cell(cell)
        self._cell, self._output_layer, self._beam_width = cell, output_layer, beam_width
        self._embedding_fn = tensors.embedding_function(embedding)
        self._length_penalty_weight = length_penalty_weight
        self._coverage_penalty_weight = coverage_penalty_weight
        self._reorder_tensor_arrays = reorder_tensor_arrays
        starts = tensors.of_rank(1, start_tokens, "start_tokens", tf.int32)
        self._end_token = tensors.of_rank(0, end_token, "end_token", tf.int32)
        self._batch_size = tf.size(starts)
        self._initial_cell_state = _map(self._split, initial_state)
        self._start_tokens = tf.tile(starts[:, None], [1, beam_width])
        self._start_inputs = self._embedding_fn(self._start_tokens)
        self._dtype = tf.nest.flatten(initial_state)[0].dtype

    @property
    def batch_size(self) -> Any:
        return self._batch_size

    @property
    def tracks_own_finished(self) -> bool:
        return True

    @property
    def output_size(self) -> BeamSearchDecoderOutput:
        return BeamSearchDecoderOutput(*[tf.TensorShape([self._beam_width])] * 3)

    @property
    def output_dtype(self) -> BeamSearchDecoderOutput:
        return BeamSearchDecoderOutput(self._dtype, tf.int32, tf.int32)

    def initialize(self, name: str | None = None) -> tuple[tf.Tensor, Any, Any]:
        # All beams start alike, so only the first may be continued.
        finished = tf.tile([tf.range(self._beam_width) > 0], [self._batch_size, 1])
        state = BeamSearchDecoderState(
            cell_state=self._initial_cell_state,
            log_probs=tf.where(finished, tf.constant(-math.inf, self._dtype), 0),
            finished=finished,
            lengths=tf.zeros_like(finished, tf.int64),
            accumulated_attention_probs=self._attention(self._initial_cell_state),
        )
        return finished, self._start_inputs, state

    def step(self, time: Any, inputs: Any, state: Any, name: str | None = None) -> tuple[Any, ...]:
        with v1.name_scope(name, "BeamSearchDecoderStep"):
            merged = _map(self._merge, (inputs, state.cell_state))
            logits, cell_state = _map(self._split, tuple(self._cell(*merged)))
            if self._output_layer is not None:
                logits = self._output_layer(logits)
            outputs, state = self._best_continuations(logits, cell_state, state)
            inputs = v1.cond(
                tf.reduce_all(state.finished),
                lambda: self._start_inputs,
                lambda: self._embedding_fn(outputs.predicted_ids),
            )
        return outputs, state, inputs, state.finished

    def _best_continuations(
        self, logits: tf.Tensor, cell_state: Any, before: BeamSearchDecoderState
    ) -> tuple[BeamSearchDecoderOutput, BeamSearchDecoderState]:
        words = tensors.size_of(logits, 2)
        is_end, has_ended = tf.equal(tf.range(words), self._end_token), before.finished[:, :, None]
        # A beam that has ended can only repeat the end token, and that is free.
        repeating = tf.where(is_end, tf.zeros([], logits.dtype), logits.dtype.min)
        log_probs = tf.where(has_ended, repeating, tf.nn.log_softmax(logits))
        log_probs += before.log_probs[:, :, None]
        lengths = before.lengths[:, :, None] + tf.cast(~has_ended & ~is_end, tf.int64)
        scores, covered = self._penalized(log_probs, lengths), before.accumulated_attention_probs
        if self._has_coverage_penalty():
            covered += tf.where(has_ended, tf.zeros([], logits.dtype), self._attention(cell_state))
            # Padding gets no attention at all, and costs nothing.
            shares = tf.where(covered > 0, tf.minimum(covered, 1), 1)
            penalty = tf.reduce_sum(tf.math.log(shares), axis=2, keepdims=True)
            scores += tf.where(has_ended, self._coverage_penalty_weight * penalty, 0)

        flat = [self._batch_size, -1]
        scores, best = tf.math.top_k(tf.reshape(scores, flat), self._beam_width)
        scores, best = (tf.ensure_shape(tensor, before.finished.shape) for tensor in (scores, best))
        parents, ids = best // words, best % words

        def of_parents(value: Any) -> Any:
            if not _has_rows(value):
                return value
            return tf.ensure_shape(tf.gather(value, parents, batch_dims=1), value.shape)

        had_ended = of_parents(before.finished)
        after = BeamSearchDecoderState(
            cell_state=_map(of_parents, cell_state),
            log_probs=tf.gather(tf.reshape(log_probs, flat), best, batch_dims=1),
            finished=had_ended | tf.equal(ids, self._end_token),
            lengths=of_parents(before.lengths) + tf.cast(~had_ended, tf.int64),
            accumulated_attention_probs=_map(of_parents, covered),
        )
        return BeamSearchDecoderOutput(scores, ids, parents), after

    def _penalized(self, log_probs: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        if _is_zero(self._length_penalty_weight):
            return log_probs
        weight = tf.cast(self._length_penalty_weight, log_probs.dtype)
        return log_probs / ((5 + tf.cast(lengths, log_probs.dtype)) / 6) ** weight

    def _has_coverage_penalty(self) -> bool:
        return not _is_zero(self._coverage_penalty_weight)

    def _attention(self, cell_state: Any) -> Any:
        """The mean of the alignments in a state, or () if no penalty needs it."""
        if not self._has_coverage_penalty():
            return ()
        is_one = isinstance(cell_state, AttentionWrapperState) or not isinstance(cell_state, tuple)
        found = [
            _mean(tf.nest.flatten(layer_state.alignments))
            for layer_state in ([cell_state] if is_one else cell_state)
            if isinstance(layer_state, AttentionWrapperState)
        ]
        if not found:
            raise ValueError("coverage_penalty_weight needs a cell that is an AttentionWrapper.")
        return _mean(found)

    def finalize(self, outputs: Any, final_state: Any, sequence_lengths: Any) -> tuple[Any, Any]:
        # `sequence_lengths` is of no use, since it hasn't followed the beams as they moved.
        longest = tf.cast(tf.reduce_max(final_state.lengths, axis=1), tf.int32)
        ids = gather_tree(outputs.predicted_ids, outputs.parent_ids, longest, self._end_token)
        if self._reorder_tensor_arrays:
            cell_state = _map(
                lambda value: self._along_beams(value, outputs.parent_ids, final_state.lengths),
                final_state.cell_state,
            )
            final_state = final_state._replace(cell_state=cell_state)
        return FinalBeamSearchDecoderOutput(ids, outputs), final_state

    def _along_beams(self, value: Any, parents: tf.Tensor, lengths: tf.Tensor) -> Any:
        """Stacks a history of steps so that each final beam has those of its own ancestors."""
        if not isinstance(value, tf.TensorArray):
            return value
        steps, width = value.stack(), self._beam_width
        own = tf.zeros_like(parents) + tf.range(width)
        longest = tf.cast(tf.reduce_max(lengths, axis=1), tf.int32)
        ancestors = gather_tree(own, parents, longest, end_token=width)
        times = tf.range(tf.shape(parents)[0])[:, None, None]
        ancestors = tf.where(times < tf.cast(lengths, tf.int32), ancestors, own)
        by_beam = tf.reshape(steps, tf.concat([tf.shape(parents), [-1]], 0))
        return tf.reshape(tf.gather(by_beam, ancestors, batch_dims=2), tf.shape(steps))

    def _split(self, value: Any) -> Any:
        return self._regrouped(value, 1, [self._batch_size, self._beam_width])

    def _merge(self, value: Any) -> Any:
        return self._regrouped(value, 2, [self._batch_size * self._beam_width])

    def _regrouped(self, value: Any, axes: int, sizes: list[Any]) -> Any:
        """Puts `sizes` in the place of the first `axes` axes."""
        if not _has_rows(value):
            return value
        inner = [tensors.size_of(value, axis) for axis in range(axes, value.shape.rank)]
        return tf.reshape(value, [*sizes, *inner])


def _has_rows(value: Any) -> bool:
    if isinstance(value, tf.TensorArray):
        return False
    if value.shape.rank is None:
        raise ValueError(f"A beam search must know the rank of {value.name}. Set its shape.")
    return value.shape.rank > 0


def _is_zero(weight: Any) -> bool:
    return bool(tf.get_static_value(weight) == 0)


def _mean(values: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n(values) / len(values)
