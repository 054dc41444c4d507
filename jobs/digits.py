"""Classify scikit-learn's 8x8 digits with a small convnet. Nothing is downloaded."""

from functools import partial
from typing import Any

import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import nn

import raytrainer as rt


class Digits(rt.Task):
    """A small convnet that classifies 8x8 images."""

    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(
            nn.Unflatten(1, (1, 8, 8)),
            *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(1024, 10)),
        )

    def compute_loss(self, batch: dict[str, torch.Tensor]) -> dict[str, Any]:
        logits = self.net(batch["image"])
        return {"loss": F.cross_entropy(logits, batch["label"]), "accuracy": (logits, batch["label"])}

    def configure_optimizers(self, total_steps: int) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)

    def configure_metrics(self) -> dict[str, Any]:
        from torchmetrics import Accuracy

        return {"accuracy": Accuracy("multiclass", num_classes=10)}


def load_digits() -> tuple[pa.Table, pa.Table]:
    from sklearn import datasets, model_selection

    images, labels = datasets.load_digits(return_X_y=True)
    table = pa.table({"image": list(images / 16), "label": labels})
    train, valid = model_selection.train_test_split(
        range(len(table)), test_size=0.2, stratify=labels, random_state=0
    )
    return table.take(train), table.take(valid)


def main(
    lr: float = 2e-3,
    plan: rt.Plan = rt.Plan(batch_size=64, micro_batch_size=16, epochs=15),
    cluster: rt.Cluster = rt.Cluster(workers=2, optimize="sharded"),
    run: rt.Run = rt.Run(monitor="valid/accuracy", mode="max"),
) -> rt.Result:
    """Train a digit classifier.

    Args:
        lr: The peak learning rate.
    """
    train, valid = load_digits()
    return rt.fit(partial(Digits, lr), train, valid, plan=plan, cluster=cluster, run=run)


if __name__ == "__main__":
    rt.launch(main)
