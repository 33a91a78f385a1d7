"""The package leaves it to the caller to define the flags."""

import tensorflow as tf
from albert import run_classifier

FLAGS = {
    **dict.fromkeys(["gcp_project", "init_checkpoint", "master", "spm_model_file"]),
    **dict.fromkeys(["tpu_name", "tpu_zone", "use_tpu"]),
    **dict.fromkeys(
        ["do_eval", "do_lower_case", "do_predict", "do_train", "use_pooled_output"], True
    ),
    **dict.fromkeys(["eval_batch_size", "predict_batch_size", "train_batch_size"], 8),
    **dict.fromkeys(["iterations_per_loop", "save_checkpoints_steps"], 100),
    "albert_config_file": "bert_config.json",
    "data_dir": ".",
    "learning_rate": 0.001,
    "max_seq_length": 8,
    "num_tpu_cores": 1,
    "num_train_epochs": 4,
    "output_dir": "out",
    "task_name": "cola",
    "vocab_file": "vocab.txt",
    "warmup_proportion": 0.1,
}
for name, value in FLAGS.items():
    tf.flags.DEFINE_string(name, None, name)
    setattr(tf.flags.FLAGS, name, value)
tf.app.run(run_classifier.main)
