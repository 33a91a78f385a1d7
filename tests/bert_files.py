"""A tiny vocabulary, config and data set for `python -m bert.run_classifier`."""

import json
import random

MODULE = "bert.run_classifier"
TRAIN_ROWS, DEV_ROWS, TEST_ROWS, BATCH_SIZE = 64, 16, 8, 8

_FILLERS = ["the", "film", "was", "very", "a", "plot"]
_VERDICTS = ["bad", "good"]


def write(folder, output_dir, *, dropout=0.1, epochs=2):
    """Returns the arguments with which the script trains, evaluates and predicts.

    It trains for `epochs * TRAIN_ROWS / BATCH_SIZE` steps. A sentence's label is 1 if it says
    "good", and 0 if it says "bad"; the rows of each file alternate, starting with 0.
    """
    folder.mkdir(parents=True, exist_ok=True)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_FILLERS, *_VERDICTS]
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    config = {
        "vocab_size": len(words),
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "max_position_embeddings": 8,
        "type_vocab_size": 2,
        "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout,
    }
    (folder / "bert_config.json").write_text(json.dumps(config))

    generator = random.Random(0)

    def sentence(row):
        return " ".join(generator.sample([*generator.sample(_FILLERS, 3), _VERDICTS[row % 2]], 4))

    # In the format of the CoLA task.
    for name, count in (("train", TRAIN_ROWS), ("dev", DEV_ROWS)):
        rows = (f"source\t{row % 2}\t\t{sentence(row)}\n" for row in range(count))
        (folder / f"{name}.tsv").write_text("".join(rows))
    rows = (f"{row}\t{sentence(row)}\n" for row in range(TEST_ROWS))
    (folder / "test.tsv").write_text("index\tsentence\n" + "".join(rows))
    return [
        *("--task_name=cola", "--do_train", "--do_eval", "--do_predict"),
        f"--data_dir={folder}",
        f"--vocab_file={folder / 'vocab.txt'}",
        f"--bert_config_file={folder / 'bert_config.json'}",
        f"--output_dir={output_dir}",
        "--max_seq_length=8",
        f"--train_batch_size={BATCH_SIZE}",
        f"--num_train_epochs={epochs}",
        "--learning_rate=0.001",
    ]
