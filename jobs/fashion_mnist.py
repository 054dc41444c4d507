"""Classify Fashion-MNIST with a convnet, BatchNorm and augmentation."""

import gzip
import urllib.request
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import nn

import raytrainer as rt

SOURCE = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"


class Classifier(rt.Task):
    """A convnet that classifies 28x28 images, and augments them while it trains."""

    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 7 * 7, 256), nn.ReLU(), nn.Linear(256, 10)),
        )

    def collate(self, columns: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
        batch = super().collate(columns)
        images = batch["image"].view(-1, 1, 28, 28) / 255
        return {**batch, "image": augment(images) if self.training else images}

    def compute_loss(self, batch: dict[str, torch.Tensor]) -> dict[str, Any]:
        logits = self.net(batch["image"])
        return {"loss": F.cross_entropy(logits, batch["label"]), "accuracy": (logits, batch["label"])}

    def predict_step(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        probabilities = self.net(batch["image"]).softmax(1)
        return {"prediction": probabilities.argmax(1), "probabilities": probabilities}

    def configure_optimizers(self, total_steps: int) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=0.05)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=total_steps)

    def configure_metrics(self) -> dict[str, Any]:
        from torchmetrics import Accuracy

        return {"accuracy": Accuracy("multiclass", num_classes=10)}


def augment(images: torch.Tensor) -> torch.Tensor:
    """Mirror half of the images, and shift each by up to a pixel. The trainer seeds this randomness."""
    images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3), images)
    shifts = torch.randint(3, (len(images), 2)).tolist()
    padded = zip(F.pad(images, (1, 1, 1, 1)), shifts, strict=True)
    return torch.stack([image[:, y : y + 28, x : x + 28] for image, (y, x) in padded])


def fetch(folder: Path, name: str, source: str) -> bytes:
    file = folder / name
    try:
        if file.exists():
            return gzip.decompress(file.read_bytes())
        print(f"Downloading {name}")
        with urllib.request.urlopen(f"{source}/{name}", timeout=60) as response:
            content = response.read()
        plain = gzip.decompress(content)  # Decompress first, so that a broken download is never kept.
        folder.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        return plain
    except (OSError, EOFError, zlib.error) as error:
        raise rt.DataError(
            f"Can't get {file}: {error}. Pass a --folder that has the four .gz files."
        ) from None


def load_split(folder: Path, split: str, source: str = SOURCE) -> pa.Table:
    pixels = np.frombuffer(fetch(folder, f"{split}-images-idx3-ubyte.gz", source), np.uint8, offset=16)
    labels = np.frombuffer(fetch(folder, f"{split}-labels-idx1-ubyte.gz", source), np.uint8, offset=8)
    return pa.table(
        {"image": pa.FixedSizeListArray.from_arrays(pixels, 28 * 28), "label": labels.astype(int)}
    )


def main(
    folder: Path = Path("~/.raytrainer/data/fashion-mnist"),
    source: str = SOURCE,
    lr: float = 3e-3,
    plan: rt.Plan = rt.Plan(batch_size=128, micro_batch_size=64, epochs=12),
    cluster: rt.Cluster = rt.Cluster(workers=(1, 2)),
    run: rt.Run = rt.Run(monitor="valid/accuracy", mode="max"),
) -> rt.Result:
    """Train on 55,000 images, pick the best checkpoint on 5,000, and score it on the 10,000 test images.

    Args:
        folder: Where the four .gz files are. Missing ones are downloaded into it.
        source: Where to download from.
        lr: The peak learning rate.
    """
    train, test = (load_split(folder.expanduser(), split, source) for split in ("train", "t10k"))
    task, cut = partial(Classifier, lr), len(train) * 11 // 12
    result = rt.fit(task, train[:cut], train[cut:], plan=plan, cluster=cluster, run=run)
    scores = rt.evaluate(task, test, checkpoint=result.best_checkpoint, cluster=rt.Cluster(workers=0))
    print(f"Test accuracy: {scores['accuracy']:.4f}")
    return result


if __name__ == "__main__":
    rt.launch(main)
