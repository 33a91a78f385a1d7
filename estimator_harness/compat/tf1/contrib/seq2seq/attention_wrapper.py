"""The cell that attends to one or more memories after each of its steps."""

from typing import Any, NamedTuple

import tensorflow as tf

from estimator_harness.compat.tf1.contrib.seq2seq import tensors
from estimator_harness.compat.tf1.contrib.seq2seq.attention import AttentionMechanism, projection

v1 = tf.compat.v1


class AttentionWrapperState(NamedTuple):
    """The last three are tuples if the wrapper was given a list of mechanisms."""

    cell_state: Any
    attention: Any
    time: Any
    alignments: Any
    alignment_history: Any
    attention_state: Any

    def clone(self, **kwargs: Any) -> "AttentionWrapperState":
        """A copy with other fields, whose tensors keep what was known of the old ones' shapes."""

        def shaped(old: Any, new: Any) -> Any:
            is_pair = isinstance(old, tf.Tensor) and isinstance(new, tf.Tensor)
            return tf.ensure_shape(new, old.shape) if is_pair and new is not old else new

        return tf.nest.map_structure(shaped, self, self._replace(**kwargs))


def _compute_attention(
    attention_mechanism: Any, cell_output: Any, attention_state: Any, attention_layer: Any
) -> tuple[tf.Tensor, tf.Tensor, Any]:
    """Returns the attention, the alignments, and the mechanism's next state."""
    alignments, state = attention_mechanism(cell_output, state=attention_state)
    context = tf.squeeze(tf.matmul(alignments[:, None], attention_mechanism.values), [1])
    if attention_layer is None:
        return context, alignments, state
    return attention_layer(tf.concat([cell_output, context], axis=1)), alignments, state


class AttentionWrapper(tf.compat.v1.nn.rnn_cell.RNNCell):
    def __init__(
        self,
        cell: Any,
        attention_mechanism: Any,
        attention_layer_size: Any = None,
        alignment_history: bool = False,
        cell_input_fn: Any = None,
        output_attention: bool = True,
        initial_cell_state: Any = None,
        name: str | None = None,
        attention_layer: Any = None,
        attention_fn: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        tensors.check_cell(cell)
        self._is_multi = isinstance(attention_mechanism, list | tuple)
        mechanisms = _as_tuple(attention_mechanism)
        if not all(isinstance(mechanism, AttentionMechanism) for mechanism in mechanisms):
            raise TypeError(
                f"{attention_mechanism!r} is not an AttentionMechanism or a list of them."
            )
        self._cell, self._attention_mechanisms = cell, mechanisms
        self._attention_layers = _layers(mechanisms, attention_layer_size, attention_layer)
        self._attention_layer_size = self._attention_size()
        self._cell_input_fn = cell_input_fn or (lambda *both: tf.concat(both, axis=-1))
        self._attention_fn = attention_fn or _compute_attention
        self._output_attention, self._alignment_history = output_attention, alignment_history
        # Past Keras, which would turn a state's tuples into wrappers of its own.
        self.__dict__["_initial_cell_state"] = initial_cell_state

    def _attention_size(self) -> int:
        depths = [int(mechanism.values.shape[-1]) for mechanism in self._attention_mechanisms]
        if self._attention_layers is None:
            return sum(depths)
        return sum(
            int(layer.compute_output_shape([None, self._cell.output_size + depth])[-1])
            for layer, depth in zip(self._attention_layers, depths, strict=True)
        )

    def _item_or_tuple(self, values: Any) -> Any:
        values = tuple(values)
        return values if self._is_multi else values[0]

    @property
    def output_size(self) -> Any:
        return self._attention_layer_size if self._output_attention else self._cell.output_size

    @property
    def state_size(self) -> AttentionWrapperState:
        sizes = [mechanism.alignments_size for mechanism in self._attention_mechanisms]
        history = sizes if self._alignment_history else [()] * len(sizes)
        return AttentionWrapperState(
            cell_state=self._cell.state_size,
            attention=self._attention_layer_size,
            time=tf.TensorShape([]),
            alignments=self._item_or_tuple(sizes),
            alignment_history=self._item_or_tuple(history),
            attention_state=self._item_or_tuple(
                mechanism.state_size for mechanism in self._attention_mechanisms
            ),
        )

    def zero_state(self, batch_size: Any, dtype: Any) -> AttentionWrapperState:
        def history(first: tf.Tensor) -> Any:
            if not self._alignment_history:
                return ()
            return tf.TensorArray(dtype, size=0, dynamic_size=True, element_shape=first.shape)

        with v1.name_scope("AttentionWrapperZeroState"):
            state, mechanisms = self._initial_cell_state, self._attention_mechanisms
            if state is None:
                state = self._cell.zero_state(batch_size, dtype)
            with tf.control_dependencies(self._batch_size_checks(batch_size)):
                state = tf.nest.map_structure(tf.identity, state)
            alignments = [
                mechanism.initial_alignments(batch_size, dtype) for mechanism in mechanisms
            ]
            return AttentionWrapperState(
                cell_state=state,
                attention=tf.zeros([batch_size, self._attention_layer_size], dtype),
                time=tf.zeros([], tf.int32),
                alignments=self._item_or_tuple(alignments),
                alignment_history=self._item_or_tuple(map(history, alignments)),
                attention_state=self._item_or_tuple(
                    mechanism.initial_state(batch_size, dtype) for mechanism in mechanisms
                ),
            )

    def _batch_size_checks(self, batch_size: Any, error_message: str | None = None) -> list[Any]:
        message = error_message or (
            "The state and the memory have different batch sizes. For a beam search, repeat the "
            "memory with tile_batch, and give zero_state the batch size times the beam width."
        )
        return [
            v1.assert_equal(batch_size, mechanism.batch_size, message=message)
            for mechanism in self._attention_mechanisms
        ]

    def call(self, inputs: Any, state: Any) -> tuple[tf.Tensor, AttentionWrapperState]:
        if not isinstance(state, AttentionWrapperState):
            raise TypeError(
                f"The state must be an AttentionWrapperState, but is a {type(state).__name__}. "
                "Make one with zero_state(...).clone(cell_state=...)."
            )
        inputs = self._cell_input_fn(inputs, state.attention)
        output, cell_state = self._cell(inputs, state.cell_state)
        states, histories = state.attention_state, state.alignment_history
        if not self._is_multi:
            states, histories = [states], [histories]
        layers = self._attention_layers or [None] * len(states)
        attended = [
            self._attention_fn(mechanism, output, own, layer)
            for mechanism, own, layer in zip(
                self._attention_mechanisms, states, layers, strict=True
            )
        ]
        attentions, alignments, states = zip(*attended, strict=True)
        if self._alignment_history:
            pairs = zip(histories, alignments, strict=True)
            histories = [history.write(state.time, latest) for history, latest in pairs]
        attention = tf.concat(attentions, axis=1)
        return attention if self._output_attention else output, AttentionWrapperState(
            cell_state=cell_state,
            attention=attention,
            time=state.time + 1,
            alignments=self._item_or_tuple(alignments),
            alignment_history=self._item_or_tuple(histories),
            attention_state=self._item_or_tuple(states),
        )


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _layers(mechanisms: tuple[Any, ...], sizes: Any, layers: Any) -> tuple[Any, ...] | None:
    if sizes is not None and layers is not None:
        raise ValueError("Give attention_layer_size or attention_layer, but not both.")
    if sizes is not None:
        layers = [projection(n, "attention_layer", mechanisms[0].dtype) for n in _as_tuple(sizes)]
    if layers is None:
        return None
    if len(_as_tuple(layers)) != len(mechanisms):
        raise ValueError(
            f"Give one attention layer or size for each of {len(mechanisms)} mechanisms."
        )
    return _as_tuple(layers)
