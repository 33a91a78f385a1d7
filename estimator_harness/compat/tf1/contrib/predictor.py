"""`tf.contrib.predictor.from_saved_model`, with which scripts try what they have exported."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf_types import Session, SessionConfig

v1 = tf.compat.v1


class Predictor:
    """Called with a dict of inputs, it returns the dict of a signature's outputs."""

    def __init__(
        self, session: Session, inputs: Mapping[str, str], outputs: Mapping[str, str]
    ) -> None:
        self.session, self.graph = session, session.graph
        self.feed_tensors, self.fetch_tensors = (
            {key: self.graph.get_tensor_by_name(name) for key, name in names.items()}
            for names in (inputs, outputs)
        )

    def __call__(self, input_dict: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := sorted(input_dict.keys() - self.feed_tensors.keys()):
            raise ValueError(f"The model has no inputs {unknown}, but {sorted(self.feed_tensors)}.")
        feeds = {
            self.feed_tensors[k]: value for k, value in input_dict.items() if value is not None
        }
        return self.session.run(self.fetch_tensors, feeds)


def from_saved_model(
    export_dir: Any,
    signature_def_key: str | None = None,
    signature_def: Any = None,
    input_names: Mapping[str, str] | None = None,
    output_names: Mapping[str, str] | None = None,
    tags: str | None = None,
    graph: Any = None,
    config: SessionConfig | None = None,
) -> Predictor:
    choices = (signature_def_key, signature_def, input_names)
    if sum(map(bool, choices)) > 1 or bool(input_names) != bool(output_names):
        raise ValueError(
            "Give only one of signature_def_key, signature_def, and input_names with output_names."
        )
    session = v1.Session(graph=graph or tf.Graph(), config=config)
    with session.graph.as_default():
        loaded = v1.saved_model.load(session, (tags or "serve").split(","), export_dir)
    if input_names and output_names:
        return Predictor(session, input_names, output_names)
    if signature_def is None:
        key, signatures = signature_def_key or "serving_default", loaded.signature_def
        if key not in signatures:
            raise ValueError(f"The model has no signature '{key}', but {sorted(signatures)}.")
        signature_def = signatures[key]
    inputs, outputs = (
        {name: tensor.name for name, tensor in side.items()}
        for side in (signature_def.inputs, signature_def.outputs)
    )
    return Predictor(session, inputs, outputs)
