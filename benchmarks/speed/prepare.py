"""Writes Fashion-MNIST and the flights to the folder it is given, as records of a fixed length."""

import sys

import numpy as np
import pandas as pd
from estimator_harness_models.fashion_mnist import data
from estimator_harness_models.wide_deep.model_def import CATEGORIES, load_flights

flights = dict(zip(("train", "test"), load_flights(), strict=True))
known = {name: sorted({*flights["train"][name], *flights["test"][name]}) for name in CATEGORIES}
for part, files in (("train", "train"), ("test", "t10k")):
    images, labels = data.load(files)
    np.column_stack([labels, images.reshape(-1, 784)]).tofile(f"{sys.argv[1]}/fashion.{part}")
    rows = flights[part]
    codes = [pd.Categorical(rows[name], known[name]).codes for name in CATEGORIES]
    table = np.column_stack([rows["late"], rows["distance"], *codes]).astype("<i4")
    table.tofile(f"{sys.argv[1]}/flights.{part}")
