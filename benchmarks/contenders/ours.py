"""`rt.fit`, with tracking, snapshots and checkpoints at their defaults."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import workload

import raytrainer as rt


class Noted(rt.Task):
    def __init__(self, work: str, folder: str) -> None:
        super().__init__()
        self.net, self.folder = workload.WORKS[work].model(), folder

    def compute_loss(self, batch: Any) -> torch.Tensor:
        return workload.loss_of(self.net, batch)

    def configure_optimizers(self, total_steps: int) -> Any:
        return torch.optim.AdamW(self.parameters(), workload.LEARNING_RATE)

    def run_step(self, step: Any) -> None:
        began = time.time()
        workload.note_step(self.folder, step.index + 1, step.minimize(self.compute_loss).loss, began)


class Waiting(Noted):
    """Its `collate` waits, as one that fetches each row's file would."""

    def __init__(self, work: str, folder: str, seconds: float) -> None:
        super().__init__(work, folder)
        self.seconds = seconds

    def collate(self, columns: Any) -> Any:
        time.sleep(self.seconds)
        return super().collate(columns)


class Float32Arithmetic(torch.overrides.TorchFunctionMode):
    """Converts bfloat16 operands for each layer. Most CPUs lack bfloat16 arithmetic, and emulate it very slowly."""

    LAYERS = (F.linear, F.conv2d, F.layer_norm, F.multi_head_attention_forward)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.LAYERS:
            args = [each.float() if getattr(each, "dtype", None) == torch.bfloat16 else each for each in args]
        return func(*args, **kwargs or {})


class Widened(Noted):
    def compute_loss(self, batch: Any) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False), Float32Arithmetic():
            return super().compute_loss(batch)


def main(
    work: str,
    file: str,
    folder: str,
    workers: int = 2,
    min_workers: int | None = None,
    epochs: int = 1000,
    elastic: bool = False,
    micro_batches: int = 0,
    accumulate: int = 1,
    bitwise: bool = False,
    bf16: bool = False,
    shuffle: bool = False,
    checkpoint_every: int | None = None,
    device: str = "cpu",
    collate_seconds: float = 0,
    **cluster: Any,
) -> None:
    """With 0 workers it needs neither Ray nor MLflow. `micro_batches` divides a step, and `accumulate` enlarges it."""
    rows = workload.WORKS[work].rows_per_worker * max(1, workers)
    size = rows // (micro_batches or max(1, workers))
    rows *= accumulate
    precision = {"precision": "bf16", "master_weights": True} if bf16 else {}
    task = Widened if bf16 else Noted
    if elastic:
        import ray

        ray.init()
    torch.set_num_threads(1)
    rt.fit(
        partial(Waiting, work, folder, collate_seconds) if collate_seconds else partial(task, work, folder),
        workload.ray_dataset(file) if elastic else file,
        plan=rt.Plan(
            batch_size=rows,
            micro_batch_size=size,
            epochs=epochs,
            shuffle=shuffle,
            bitwise=bitwise,
            **precision,
        ),
        cluster=rt.Cluster(
            workers=(min_workers or 1, workers) if elastic or min_workers else workers,
            device=device,
            **cluster,
        ),
        run=rt.Run(
            storage=folder,
            track=workers > 0,
            tracking_uri=f"sqlite:///{Path(folder).parent}/mlflow.db",
            checkpoint_every=checkpoint_every,
        ),
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
