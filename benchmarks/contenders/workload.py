"""The models that every contender trains, and the log in which its workers note each finished step."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import nn

LEARNING_RATE = 1e-4
PIXELS, CLASSES, TOKENS, VOCABULARY = 784, 10, 64, 256


def mlp(width: int, depth: int = 5) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (PIXELS, *[width] * (depth - 1)):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES))


class Residual(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.01 * super().forward(x)


def residual(depth: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(PIXELS, 16), *(Residual(16, 16) for _ in range(depth)), nn.Linear(16, CLASSES)
    )


def transformer(width: int = 256, depth: int = 4) -> nn.Module:
    layers = [
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0, batch_first=True)
        for _ in range(depth)
    ]
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY))


class CausalLayer(nn.TransformerEncoderLayer):
    def __init__(self, width: int) -> None:
        super().__init__(width, width // 64, 4 * width, 0, "gelu", batch_first=True, norm_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        return super().forward(x, mask, is_causal=True)


def decoder(width: int, depth: int) -> nn.Module:
    layers = [CausalLayer(width) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY))


class ResidualConvolutions(nn.Module):
    """ResNet's basic block. It halves the image where it adds channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first = nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs))
        self.second = nn.Sequential(nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs))
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.shortcut(x) + self.second(self.first(x).relu())).relu()


def convnet() -> nn.Module:
    channels = (32, 32, 64, 64, 128, 128, 256, 256)
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        nn.Conv2d(1, channels[0], 3, padding=1),
        *itertools.starmap(ResidualConvolutions, itertools.pairwise(channels)),
        nn.Flatten(),
        nn.Linear(channels[-1] * 4 * 4, CLASSES),
    )


class Gpt2(nn.Module):
    """GPT-2's blocks as transformers builds them, with this small vocabulary."""

    def __init__(self, compiled: bool = False) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        config = GPT2Config(
            vocab_size=VOCABULARY, n_layer=14, bos_token_id=0, eos_token_id=0, use_cache=False
        )
        self.model = GPT2LMHeadModel(config)
        for block in self.model.transformer.h if compiled else ():
            block.compile()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).logits


def clusters(rows: int = 60_000) -> tuple[np.ndarray, np.ndarray]:
    """Noisy ones, so that the loss falls slowly and tells the contenders apart if they differ."""
    random = np.random.default_rng(0)
    labels = random.integers(0, CLASSES, rows)
    noise = random.standard_normal((rows, PIXELS), np.float32)
    return 0.1 * random.standard_normal((CLASSES, PIXELS), np.float32)[labels] + noise, labels


def cipher(rows: int = 60_000) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (rows, TOKENS))
    return tokens, (7 * tokens + 3) % VOCABULARY


@dataclass(frozen=True)
class Work:
    build: Callable[[], nn.Module]
    rows_per_worker: int
    data: Callable[[], tuple[np.ndarray, np.ndarray]] = clusters

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build()


WORKS = {
    "18M MLP": Work(partial(mlp, 2048), 32),
    "27M MLP": Work(partial(mlp, 2048, depth=7), 32),
    "77M MLP": Work(partial(mlp, 2048, depth=19), 32),
    "3M MLP": Work(partial(mlp, 768), 32),
    "0.1M MLP": Work(partial(mlp, 128, depth=1), 64),
    "3M transformer": Work(transformer, 8, cipher),
    "3M transformer, compiled": Work(lambda: torch.compile(transformer()), 8, cipher),
    "100M transformer": Work(partial(transformer, 768, 14), 1, cipher),
    "100M decoder": Work(partial(decoder, 768, 14), 1, cipher),
    "6M decoder": Work(partial(decoder, 256, 8), 8, cipher),
    "3M convnet": Work(convnet, 24),
    "tiny decoder": Work(partial(decoder, 64, 1), 1, cipher),
    "100M GPT-2": Work(Gpt2, 1, cipher),
    "100M GPT-2, compiled": Work(partial(Gpt2, compiled=True), 1, cipher),
    "2.4M in 12 tensors": Work(partial(mlp, 672), 32),
    "24M in 12 tensors": Work(partial(mlp, 2352), 32),
    "50 small tensors": Work(partial(residual, 23), 32),
    "500 small tensors": Work(partial(residual, 248), 32),
}


def loss_of(model: Callable[[torch.Tensor], torch.Tensor], batch: dict[str, Any]) -> torch.Tensor:
    inputs = batch["x"] / 255 if batch["x"].dtype == torch.uint8 else batch["x"]
    return F.cross_entropy(model(inputs).float().flatten(0, -2), batch["y"].flatten(), label_smoothing=0.1)


def write_rows(file: Path, x: np.ndarray, y: np.ndarray) -> Path:
    def column(values: np.ndarray) -> Any:
        return (
            values if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        )

    pq.write_table(
        pa.table({"x": column(x), "y": column(y)}), file, row_group_size=5000, use_dictionary=False
    )
    return file


def as_arrays(table: pa.Table) -> dict[str, np.ndarray]:
    def array(chunk: Any) -> np.ndarray:
        nested = pa.types.is_fixed_size_list(chunk.type)
        return np.asarray(chunk.flatten()).reshape(len(chunk), -1) if nested else np.asarray(chunk)

    return {name: np.concatenate(list(map(array, table[name].chunks))) for name in table.column_names}


def ray_dataset(file: str) -> Any:
    """Materialized, with tensor columns, which Ray Data batches fastest."""
    import ray.data

    def tensors(table: pa.Table) -> dict[str, np.ndarray]:  # not as_arrays: this module imports torch
        x = table["x"].combine_chunks()
        return {"x": np.asarray(x.flatten()).reshape(len(x), -1), "y": np.array(table["y"].to_pylist())}

    return (
        ray.data.read_parquet(file)
        .map_batches(tensors, batch_format="pyarrow", batch_size=None)
        .materialize()
    )


def note_step(folder: str, step: int, loss: float, began: float = 0) -> None:
    _log_in(folder).write(f"{time.time()} {os.getpid()} {step} {loss} {began}\n")


@cache
def note_start(folder: str, step: int, joined: float) -> float:
    """Note a step as it starts, once however many micro-batches it has. Returns the time of that."""
    note_step(folder, step, 0, joined)
    return time.time()


@cache
def _log_in(folder: str) -> TextIO:
    return open(f"{folder}/steps", "a", buffering=1)
