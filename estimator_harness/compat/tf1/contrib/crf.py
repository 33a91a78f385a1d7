"""`tf.contrib.crf`: a linear-chain conditional random field over padded batches.

`inputs` are scores of shape [batch, time, tags], and `transition_params[i, j]` is the score of tag
j right after tag i.
"""

from typing import Any

import numpy as np
import tensorflow as tf


def crf_log_likelihood(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any = None
) -> tuple[tf.Tensor, Any]:
    if transition_params is None:
        tags = tf.compat.dimension_value(inputs.shape[2])
        transition_params = tf.compat.v1.get_variable("transitions", [tags, tags])
    score = crf_sequence_score(inputs, tag_indices, sequence_lengths, transition_params)
    return score - crf_log_norm(inputs, sequence_lengths, transition_params), transition_params


def crf_sequence_score(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any
) -> tf.Tensor:
    unary = crf_unary_score(tag_indices, sequence_lengths, inputs)
    return unary + crf_binary_score(tag_indices, sequence_lengths, transition_params)


def crf_unary_score(tag_indices: Any, sequence_lengths: Any, inputs: Any) -> tf.Tensor:
    scores = tf.gather(inputs, _without_padding(tag_indices, sequence_lengths), batch_dims=2)
    mask = tf.sequence_mask(sequence_lengths, tf.shape(scores)[1], scores.dtype)
    return tf.reduce_sum(scores * mask, axis=1)


def crf_binary_score(tag_indices: Any, sequence_lengths: Any, transition_params: Any) -> tf.Tensor:
    tags = _without_padding(tag_indices, sequence_lengths)
    scores = tf.gather_nd(transition_params, tf.stack([tags[:, :-1], tags[:, 1:]], axis=2))
    mask = tf.sequence_mask(sequence_lengths, tf.shape(tags)[1], scores.dtype)
    return tf.reduce_sum(scores * mask[:, 1:], axis=1)


def crf_log_norm(inputs: Any, sequence_lengths: Any, transition_params: Any) -> tf.Tensor:
    last = _forward(inputs, sequence_lengths, transition_params, tf.reduce_logsumexp)[-1]
    norm = tf.reduce_logsumexp(last, axis=1)
    return tf.where(tf.greater(sequence_lengths, 0), norm, tf.zeros_like(norm))


def crf_decode(
    potentials: Any, transition_params: Any, sequence_length: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """The best tags of each row, with zeros past its length, and their score."""
    potentials, lengths = tf.convert_to_tensor(potentials), tf.cast(sequence_length, tf.int32)
    best = _forward(potentials, lengths, transition_params, tf.reduce_max)
    into = tf.transpose(transition_params)

    def back(following: tf.Tensor, step: Any) -> tf.Tensor:
        time, scores = step
        onward = tf.where((time + 1 < lengths)[:, None], tf.gather(into, following), 0)
        return tf.argmax(scores + onward, axis=1, output_type=tf.int32)

    times = tf.range(tf.shape(best)[0])
    tags = tf.transpose(tf.scan(back, (times, best), tf.zeros_like(lengths), reverse=True))
    tags *= tf.sequence_mask(lengths, tf.size(times), tf.int32)
    return tf.ensure_shape(tags, potentials.shape[:2]), tf.reduce_max(best[-1], axis=1)


def viterbi_decode(score: Any, transition_params: Any) -> tuple[list[Any], Any]:
    """`crf_decode` for one sequence, in NumPy."""
    best, origins = np.asarray(score[0]), []
    for row in score[1:]:
        paths = best[:, None] + transition_params
        origins.append(paths.argmax(axis=0))
        best = paths.max(axis=0) + row
    tags = [best.argmax()]
    for origin in reversed(origins):
        tags.append(origin[tags[-1]])
    return tags[::-1], best.max()


def _without_padding(tag_indices: Any, lengths: Any) -> tf.Tensor:
    """Puts tag 0 past each row's length, since the padding may be a number that is not a tag."""
    tags = tf.convert_to_tensor(tag_indices)
    return tags * tf.sequence_mask(lengths, tf.shape(tags)[1], tags.dtype)


def _forward(inputs: Any, lengths: Any, transitions: Any, reduce: Any) -> tf.Tensor:
    """[time, batch, tags]: the paths that end in each tag, reduced. Padding repeats the last."""
    steps, lengths = tf.transpose(inputs, [1, 0, 2]), tf.cast(lengths, tf.int32)
    transitions = tf.convert_to_tensor(transitions)

    def advance(before: tf.Tensor, step: Any) -> tf.Tensor:
        time, scores = step
        after = scores + reduce(before[:, :, None] + transitions, axis=1)
        is_inside = tf.logical_and(time > 0, time < lengths)
        return tf.ensure_shape(tf.where(is_inside[:, None], after, before), before.shape)

    return tf.scan(advance, (tf.range(tf.shape(steps)[0]), steps), steps[0])
