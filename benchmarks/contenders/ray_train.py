"""Ray Train's TorchTrainer over materialized Ray Data, with DDP tuned and no MLflow."""

import json
import sys
import tempfile

import ray
import ray.data
import torch
import workload
from ray import train
from ray.train import torch as train_torch

from raytrainer._worker.allocator import keep_freed_memory

# Often, so that it loses as few steps as a user could make it.
_ELASTIC_CHECKPOINT_STEPS = 50


def main(
    work: str, file: str, folder: str, workers: int = 2, epochs: int = 1000, elastic: bool = False
) -> None:
    def loop() -> None:
        keep_freed_memory()
        context, step, net = train.get_context(), 0, workload.WORKS[work].model()
        optimizer = torch.optim.AdamW(net.parameters(), workload.LEARNING_RATE, fused=True)

        def save() -> None:
            with tempfile.TemporaryDirectory() as saved:
                if leads := context.get_world_rank() == 0:
                    torch.save((net.state_dict(), optimizer.state_dict(), step), f"{saved}/state.pt")
                train.report({}, train.Checkpoint.from_directory(saved) if leads else None)

        if checkpoint := train.get_checkpoint():
            with checkpoint.as_directory() as saved:
                weights, moments, step = torch.load(f"{saved}/state.pt")
            net.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        model = train_torch.prepare_model(net, parallel_strategy_kwargs={"gradient_as_bucket_view": True})
        rows = workload.WORKS[work].rows_per_worker * workers // context.get_world_size()
        for _ in range(epochs):
            for batch in train.get_dataset_shard("train").iter_torch_batches(batch_size=rows):
                optimizer.zero_grad()
                loss = workload.loss_of(model, batch)
                loss.backward()
                optimizer.step()
                workload.note_step(folder, step := step + 1, loss.item())
                if elastic and step % _ELASTIC_CHECKPOINT_STEPS == 0:
                    save()
            save()

    ray.init(**{} if elastic else {"address": "local", "num_cpus": workers + 2, "include_dashboard": False})
    ray.data.DataContext.get_current().enable_progress_bars = False
    train_torch.TorchTrainer(
        loop,
        datasets={"train": workload.ray_dataset(file)},
        scaling_config=train.ScalingConfig(
            num_workers=(1, workers) if elastic else workers, elastic_resize_monitor_interval_s=5
        ),
        run_config=train.RunConfig(
            storage_path=folder,
            failure_config=train.FailureConfig(max_failures=-1 if elastic else 0),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
