"""The two endless jobs that recovery.py strikes: recovery_jobs.py CONTENDER WIDTH FOLDER."""

import itertools
import os
import sys
import tempfile
import time
from functools import partial
from typing import Any

import numpy as np
import ray
import ray.cloudpickle
import ray.data
import torch
import torch.nn.functional as F
import workload

import raytrainer as rt

BATCH, ROWS = 2 * workload.ROWS_PER_WORKER, 60_000
# Often, so that Ray Train loses as few steps as a user could make it.
RAY_TRAIN_CHECKPOINT_STEPS = 50


def note_step(folder: str, step: int) -> None:
    with open(f"{folder}/steps", "a") as log:
        log.write(f"{time.time()} {os.getpid()} {step}\n")


def materialized_rows() -> ray.data.Dataset:
    """Made by tasks, so that its blocks lie on the nodes that get killed."""

    def make(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(("image", "label"), workload.arrays(len(columns["id"])), strict=True))

    return ray.data.range(ROWS, override_num_blocks=12).map_batches(make, batch_size=None).materialize()


class Noted(rt.Task):
    def __init__(self, width: int, folder: str) -> None:
        super().__init__()
        self.net, self.folder = workload.mlp(width), folder

    def compute_loss(self, batch: Any) -> torch.Tensor:
        return F.cross_entropy(self.net(batch["image"]), batch["label"], label_smoothing=0.1)

    def configure_optimizers(self, total_steps: int) -> Any:
        return torch.optim.AdamW(self.parameters(), workload.LEARNING_RATE)

    def run_step(self, step: Any) -> None:
        super().run_step(step)
        note_step(self.folder, step.index + 1)


def raytrainer(width: int, folder: str) -> None:
    rt.fit(
        partial(Noted, width, folder),
        materialized_rows(),
        plan=rt.Plan(batch_size=BATCH, micro_batch_size=workload.ROWS_PER_WORKER, epochs=1000),
        cluster=rt.Cluster(workers=(1, 2)),
        run=rt.Run(storage=folder, tracking_uri=f"sqlite:///{folder}/mlflow.db"),
    )


def ray_train(width: int, folder: str) -> None:
    from ray import train
    from ray.train import torch as train_torch

    def loop() -> None:
        context, step = train.get_context(), 0
        net = workload.mlp(width)
        optimizer = torch.optim.AdamW(net.parameters(), workload.LEARNING_RATE, fused=True)
        if checkpoint := train.get_checkpoint():
            with checkpoint.as_directory() as saved:
                weights, moments, step = torch.load(f"{saved}/state.pt")
            net.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        model, shard = train_torch.prepare_model(net), train.get_dataset_shard("train")
        for _ in itertools.count():
            for batch in shard.iter_torch_batches(batch_size=BATCH // context.get_world_size()):
                optimizer.zero_grad()
                F.cross_entropy(model(batch["image"]), batch["label"], label_smoothing=0.1).backward()
                optimizer.step()
                note_step(folder, step := step + 1)
                if step % RAY_TRAIN_CHECKPOINT_STEPS == 0:
                    with tempfile.TemporaryDirectory() as saved:
                        if leads := context.get_world_rank() == 0:
                            torch.save((net.state_dict(), optimizer.state_dict(), step), f"{saved}/state.pt")
                        train.report({}, train.Checkpoint.from_directory(saved) if leads else None)

    train_torch.TorchTrainer(
        loop,
        datasets={"train": materialized_rows()},
        scaling_config=train.ScalingConfig(num_workers=(1, 2)),
        run_config=train.RunConfig(
            storage_path=folder,
            failure_config=train.FailureConfig(max_failures=-1),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


if __name__ == "__main__":
    contender, width, folder = sys.argv[1:]
    ray.cloudpickle.register_pickle_by_value(workload)
    ray.init()
    {"raytrainer": raytrainer, "ray_train": ray_train}[contender](int(width), folder)
