"""The attention mechanisms, which score each position of a memory against a query.

Models subclass these, so the private attributes have the names that such subclasses read.
"""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.tf1.contrib.seq2seq import tensors

v1 = tf.compat.v1
# The alignments, and the mechanism's next state.
Attended = tuple[tf.Tensor, tf.Tensor]


class AttentionMechanism:
    @property
    def alignments_size(self) -> Any:
        raise NotImplementedError

    @property
    def state_size(self) -> Any:
        raise NotImplementedError


class _BaseAttentionMechanism(AttentionMechanism):
    """Holds the memory, of shape [batch, time, ...], with zeros past each row's length."""

    def __init__(
        self,
        query_layer: Any,
        memory: Any,
        probability_fn: Any,
        memory_sequence_length: Any = None,
        memory_layer: Any = None,
        check_inner_dims_defined: bool = True,
        score_mask_value: Any = None,
        custom_key_value_fn: Any = None,
        name: str | None = None,
    ) -> None:
        memory = tf.convert_to_tensor(memory)
        if check_inner_dims_defined and not memory.shape[2:].is_fully_defined():
            raise ValueError(f"Only the memory's batch and time may be unknown: {memory.shape}.")
        self._query_layer, self._memory_layer = query_layer, memory_layer
        self.dtype = memory.dtype if memory_layer is None else memory_layer.dtype
        self._probability_fn = lambda score, previous: probability_fn(
            _maybe_mask_score(score, memory_sequence_length, None, score_mask_value), previous
        )
        with v1.name_scope(name, "BaseAttentionMechanismInit"):
            if memory_sequence_length is not None:
                mask = tf.sequence_mask(memory_sequence_length, tf.shape(memory)[1], memory.dtype)
                inner = (tf.newaxis,) * (memory.shape.rank - 2)
                memory = tf.ensure_shape(memory * mask[(..., *inner)], memory.shape)
            self._values = memory
            self._keys = memory if memory_layer is None else memory_layer(memory)
            if custom_key_value_fn is not None:
                self._keys, self._values = custom_key_value_fn(self._keys, self._values)
            self._batch_size = tensors.size_of(self._keys, 0)
            self._alignments_size = tensors.size_of(self._keys, 1)

    memory_layer = property(lambda self: self._memory_layer)
    query_layer = property(lambda self: self._query_layer)
    values = property(lambda self: self._values)
    keys = property(lambda self: self._keys)
    batch_size = property(lambda self: self._batch_size)

    @property
    def alignments_size(self) -> Any:
        return self._alignments_size

    @property
    def state_size(self) -> Any:
        return self._alignments_size

    def initial_alignments(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return tf.zeros([batch_size, self._alignments_size], dtype)

    def initial_state(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return self.initial_alignments(batch_size, dtype)


class _BaseMonotonicAttentionMechanism(_BaseAttentionMechanism):
    def initial_alignments(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        """All attention starts on the first position."""
        return tf.one_hot(tf.zeros([batch_size], tf.int32), self._alignments_size, dtype=dtype)


class LuongAttention(_BaseAttentionMechanism):
    """Scores by the dot product of the query and each key."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        scale: bool = False,
        probability_fn: Any = None,
        score_mask_value: Any = None,
        dtype: Any = None,
        custom_key_value_fn: Any = None,
        name: str = "LuongAttention",
    ) -> None:
        super().__init__(
            None,
            memory,
            lambda score, _: (probability_fn or tf.nn.softmax)(score),
            memory_sequence_length,
            projection(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            custom_key_value_fn=custom_key_value_fn,
            name=name,
        )
        self._num_units, self._scale, self._name = num_units, scale, name

    def __call__(self, query: Any, state: Any) -> Attended:
        with v1.variable_scope(None, "luong_attention", [query]):
            score = _dot_score(query, self._keys, self._scale)
        alignments = self._probability_fn(score, state)
        return alignments, alignments


class BahdanauAttention(_BaseAttentionMechanism):
    """Scores by a hidden layer over the sum of the query and each key."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        normalize: bool = False,
        probability_fn: Any = None,
        score_mask_value: Any = None,
        dtype: Any = None,
        custom_key_value_fn: Any = None,
        name: str = "BahdanauAttention",
    ) -> None:
        super().__init__(
            projection(num_units, "query_layer", dtype),
            memory,
            lambda score, _: (probability_fn or tf.nn.softmax)(score),
            memory_sequence_length,
            projection(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            custom_key_value_fn=custom_key_value_fn,
            name=name,
        )
        self._num_units, self._normalize, self._name = num_units, normalize, name

    def __call__(self, query: Any, state: Any) -> Attended:
        with v1.variable_scope(None, "bahdanau_attention", [query]):
            score = _additive_score(self.query_layer(query), self._keys, self._normalize)
        alignments = self._probability_fn(score, state)
        return alignments, alignments


class LuongMonotonicAttention(_BaseMonotonicAttentionMechanism):
    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        scale: bool = False,
        score_mask_value: Any = None,
        sigmoid_noise: float = 0.0,
        sigmoid_noise_seed: int | None = None,
        score_bias_init: float = 0.0,
        mode: str = "parallel",
        dtype: Any = None,
        name: str = "LuongMonotonicAttention",
    ) -> None:
        super().__init__(
            None,
            memory,
            functools.partial(_monotonic_alignments, sigmoid_noise, sigmoid_noise_seed, mode),
            memory_sequence_length,
            projection(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            name=name,
        )
        self._num_units, self._scale, self._name = num_units, scale, name
        self._score_bias_init = score_bias_init

    def __call__(self, query: Any, state: Any) -> Attended:
        with v1.variable_scope(None, "luong_monotonic_attention", [query]):
            score = _dot_score(query, self._keys, self._scale)
            score += _scalar("attention_score_bias", self._score_bias_init, score.dtype)
        alignments = self._probability_fn(score, state)
        return alignments, alignments


class BahdanauMonotonicAttention(_BaseMonotonicAttentionMechanism):
    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        normalize: bool = False,
        score_mask_value: Any = None,
        sigmoid_noise: float = 0.0,
        sigmoid_noise_seed: int | None = None,
        score_bias_init: float = 0.0,
        mode: str = "parallel",
        dtype: Any = None,
        name: str = "BahdanauMonotonicAttention",
    ) -> None:
        super().__init__(
            projection(num_units, "query_layer", dtype),
            memory,
            functools.partial(_monotonic_alignments, sigmoid_noise, sigmoid_noise_seed, mode),
            memory_sequence_length,
            projection(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            name=name,
        )
        self._num_units, self._normalize, self._name = num_units, normalize, name
        self._score_bias_init = score_bias_init

    def __call__(self, query: Any, state: Any) -> Attended:
        with v1.variable_scope(None, "bahdanau_monotonic_attention", [query]):
            score = _additive_score(self.query_layer(query), self._keys, self._normalize)
            score += _scalar("attention_score_bias", self._score_bias_init, score.dtype)
        alignments = self._probability_fn(score, state)
        return alignments, alignments


def projection(units: int, name: str, dtype: Any) -> Any:
    return v1.layers.Dense(units, use_bias=False, name=name, dtype=dtype or tf.float32)


def _scalar(name: str, start: float, dtype: tf.DType) -> Any:
    return v1.get_variable(name, [], dtype, v1.constant_initializer(start))


def _dot_score(query: tf.Tensor, keys: tf.Tensor, scale: bool) -> tf.Tensor:
    if not query.shape[-1:].is_compatible_with(keys.shape[-1:]):
        raise ValueError(
            f"Luong attention has {keys.shape[-1]} units, but its query has {query.shape[-1]}. "
            "Set num_units to the cell's output size."
        )
    score = tf.linalg.matvec(keys, query)
    return _scalar("attention_g", 1, query.dtype) * score if scale else score


def _additive_score(query: tf.Tensor, keys: tf.Tensor, normalize: bool) -> tf.Tensor:
    units = tensors.size_of(keys, 2)
    direction, hidden = v1.get_variable("attention_v", [units], query.dtype), keys + query[:, None]
    if normalize:
        length = _scalar("attention_g", math.sqrt(1 / units), query.dtype)
        hidden += v1.get_variable("attention_b", [units], query.dtype, v1.zeros_initializer())
        direction = length * direction * tf.math.rsqrt(tf.reduce_sum(tf.square(direction)))
    return tf.reduce_sum(direction * tf.tanh(hidden), axis=2)


def _maybe_mask_score(
    score: tf.Tensor,
    memory_sequence_length: Any = None,
    memory_mask: Any = None,
    score_mask_value: Any = None,
) -> tf.Tensor:
    if memory_sequence_length is not None:
        if memory_mask is not None:
            raise ValueError("Give memory_sequence_length or memory_mask, but not both.")
        message = "Each memory_sequence_length must be positive, or there is nothing to attend to."
        with tf.control_dependencies([v1.assert_positive(memory_sequence_length, message=message)]):
            memory_mask = tf.sequence_mask(memory_sequence_length, tf.shape(score)[1])
    if memory_mask is None:
        return score
    outside = -math.inf if score_mask_value is None else score_mask_value
    return tf.ensure_shape(tf.where(memory_mask, score, tf.cast(outside, score.dtype)), score.shape)


def hardmax(logits: Any, name: str | None = None) -> tf.Tensor:
    with v1.name_scope(name, "Hardmax"):
        logits = tf.convert_to_tensor(logits)
        return tf.one_hot(tf.argmax(logits, -1), tensors.size_of(logits, -1), dtype=logits.dtype)


def safe_cumprod(x: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
    """The cumulative product of probabilities, as a sum of logarithms."""
    x = tf.convert_to_tensor(x)
    tiny = np.finfo(x.dtype.as_numpy_dtype).tiny
    return tf.exp(tf.cumsum(tf.math.log(tf.clip_by_value(x, tiny, 1)), *args, **kwargs))


def monotonic_attention(p_choose_i: Any, previous_attention: Any, mode: str) -> tf.Tensor:
    """Attention moves on from where it was, and stops at position i with `p_choose_i[:, i]`."""
    stops, previous = tf.convert_to_tensor(p_choose_i), tf.convert_to_tensor(previous_attention)
    if mode == "recursive":
        passes = tf.concat([tf.ones_like(stops[:, :1]), 1 - stops[:, :-1]], axis=1)
        reached = tf.scan(
            lambda before, step: tf.reshape(before * step[0] + step[1], tf.shape(before)),
            (tf.transpose(passes), tf.transpose(previous)),
            tf.zeros_like(stops[:, 0]),
        )
        return stops * tf.transpose(reached)
    if mode == "parallel":
        passed = safe_cumprod(1 - stops, axis=1, exclusive=True)
        return stops * passed * tf.cumsum(previous / tf.clip_by_value(passed, 1e-10, 1), axis=1)
    if mode == "hard":
        stops *= tf.cumsum(previous, axis=1)
        return stops * tf.math.cumprod(1 - stops, axis=1, exclusive=True)
    raise ValueError(f"`mode` must be 'recursive', 'parallel' or 'hard', but is {mode!r}.")


def _monotonic_alignments(
    noise: float, seed: int | None, mode: str, score: tf.Tensor, previous: tf.Tensor
) -> tf.Tensor:
    if noise > 0:
        score += noise * tf.random.normal(tf.shape(score), dtype=score.dtype, seed=seed)
    stops = tf.cast(score > 0, score.dtype) if mode == "hard" else tf.sigmoid(score)
    return monotonic_attention(stops, previous, mode)
