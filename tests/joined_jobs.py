"""Run by horovodrun: trains several jobs in a row, since starting workers is what takes time."""

import json
import sys

import tensorflow as tf
from models import TRAIN, Flexible, v1

import estimator_harness as eh


class ShowsItsDraws(Flexible):
    def model_fn(self, features, labels, mode):
        if mode == TRAIN:
            draw = tf.random.uniform([])
            is_first = tf.equal(v1.train.get_global_step(), 0)
            show = tf.cond(
                is_first, lambda: tf.print("first draw:", draw, output_stream=sys.stdout), tf.no_op
            )
            with tf.control_dependencies([show]):
                labels = tf.identity(labels)
        return super().model_fn(features, labels, mode)


model = sys.argv[1]
for name, run_dir, config in json.loads(sys.argv[2]):
    try:
        eh.train(ShowsItsDraws if name == "masks" else model, config, run_dir=run_dir)
    except eh.HarnessError as refusal:
        print(f"{name}: {refusal}")
