"""The model, data and optimizer that every contender trains."""

import numpy as np
import pyarrow as pa
import torch
from torch import nn

ROWS_PER_WORKER = 32
LEARNING_RATE = 1e-4


def mlp(width: int = 2048) -> nn.Module:
    """784, five hidden layers and 10: 18M parameters at the default width."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs in (784, width, width, width, width):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def arrays(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Ten noisy clusters, so that the loss falls slowly and tells the contenders apart if they differ."""
    random = np.random.default_rng(0)
    labels = random.integers(0, 10, rows)
    images = 0.1 * random.normal(size=(10, 784))[labels] + random.normal(size=(rows, 784))
    return images.astype(np.float32), labels


def table(rows: int) -> pa.Table:
    images, labels = arrays(rows)
    return pa.table({"image": pa.FixedSizeListArray.from_arrays(images.ravel(), 784), "label": labels})
