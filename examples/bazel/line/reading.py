from pathlib import Path

import numpy as np


def points():
    return np.loadtxt(Path(__file__).with_name("points.csv"), "float32", delimiter=",").T / 50
