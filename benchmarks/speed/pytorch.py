"""The Criteo-shaped model in PyTorch: `pytorch.py LAYER ROWS.npz`. It prints a step's seconds.

It is given every advantage: its ids are hashed beforehand, a column's linear weight shares a row
with its embedding, and Adagrad takes the place of Ftrl, which PyTorch lacks.
"""

import itertools
import json
import statistics
import sys
import time

import numpy as np
import torch

COLUMNS, BUCKETS, WIDTH, BATCH, RATE = 26, 10_000, 16, 256, 0.01


def fbgemm():
    """Its backward pass updates the rows. Their width must be a multiple of 4."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as batched

    spec = BUCKETS, WIDTH + 4, batched.EmbeddingLocation.HOST, batched.ComputeDevice.CPU
    tables = batched.SplitTableBatchedEmbeddingBagsCodegen(
        [spec] * COLUMNS, optimizer=batched.OptimType.EXACT_ADAGRAD, learning_rate=RATE
    )
    offsets = torch.arange(COLUMNS * BATCH + 1)
    return lambda ids: tables(ids.T.reshape(-1), offsets), []


def embedding_bag():
    table = torch.nn.EmbeddingBag(COLUMNS * BUCKETS, WIDTH + 1, mode="sum", sparse=True)
    torch.nn.init.normal_(table.weight, std=0.01)
    starts = BUCKETS * torch.arange(COLUMNS)
    return lambda ids: table((ids + starts).view(-1, 1)), [
        torch.optim.Adagrad([table.weight], RATE)
    ]


def main(layer, path):
    data = [torch.from_numpy(array).split(BATCH) for array in np.load(path).values()]
    batches = itertools.cycle(zip(*data, strict=True))
    look_up, optimizers = {"fbgemm": fbgemm, "embedding_bag": embedding_bag}[layer]()
    nn = torch.nn
    hidden = nn.Linear(COLUMNS * WIDTH + 13, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
    deep, wide = nn.Sequential(*hidden, nn.Linear(64, 1)), nn.Linear(13, 1)
    optimizers.append(
        torch.optim.Adagrad([*deep.parameters(), *wide.parameters()], RATE, fused=True)
    )

    def window():
        start = time.perf_counter()
        for ids, numbers, labels in itertools.islice(batches, 100):
            vectors, weights = look_up(ids).view(BATCH, COLUMNS, -1).tensor_split([WIDTH], 2)
            logits = deep(torch.cat([vectors.flatten(1), numbers], 1)) + wide(numbers)
            logits = logits[:, 0] + weights[:, :, 0].sum(1)
            nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return (time.perf_counter() - start) / 100

    print(json.dumps({"step": statistics.median(window() for _ in range(10))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
