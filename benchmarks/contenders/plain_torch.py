"""A hand-written loop over tensors in memory: alone, or under DDP, ZeRO or FSDP2."""

import itertools
import json
import sys
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import workload
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

_STEPS_BETWEEN_GPU_SYNCS = 20


def wrap(
    model: nn.Module, kind: str, tuned: bool, bucket_mb: float | None, bf16: bool
) -> tuple[nn.Module, torch.optim.Optimizer]:
    settings: dict[str, Any] = {"lr": workload.LEARNING_RATE, "fused": tuned or None}
    if kind.startswith("fsdp"):
        from torch.distributed.fsdp import fully_shard

        for layer in [*(layer for layer in model.children() if list(layer.parameters())), model]:
            fully_shard(layer, reshard_after_forward=kind == "fsdp, resharding" or not tuned)
    elif kind != "alone":
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=tuned, forward_sync_buffers=not tuned, bucket_cap_mb=bucket_mb
        )
        if bf16:  # DDP refuses this hook by its name where there is no NCCL, though gloo can run it.
            model.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))
    if kind.startswith("zero"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        settings["parameters_as_bucket_view"] = kind == "zero buckets"
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **settings)
    return model, torch.optim.AdamW(model.parameters(), **settings)


def backward(model: nn.Module, batch: dict[str, torch.Tensor], parts: int) -> torch.Tensor:
    loss = workload.loss_of(model, batch) / parts
    loss.backward()
    return loss.detach()


def train(
    rank: int,
    arrays: dict[str, np.ndarray],
    work: str,
    folder: str,
    kind: str,
    workers: int,
    tuned: bool = True,
    keep_memory: bool = False,
    accumulate: int = 1,
    bucket_mb: float | None = None,
    bf16: bool = False,
    device: str = "cpu",
) -> None:
    torch.set_num_threads(1)
    if keep_memory:
        from raytrainer._worker.allocator import keep_freed_memory

        keep_freed_memory()
    if kind != "alone":
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=workers)
    model, optimizer = wrap(workload.WORKS[work].model().to(device), kind, tuned, bucket_mb, bf16)
    columns = {name: torch.from_numpy(values) for name, values in arrays.items()}
    if device == "cuda":
        columns = {name: values.pin_memory() for name, values in columns.items()}
    rows = workload.WORKS[work].rows_per_worker * accumulate
    starts = range(rank * rows, len(columns["y"]) // (workers * rows) * workers * rows, workers * rows)
    for step, start in enumerate(itertools.cycle(starts), 1):
        batch = {k: v[start : start + rows].to(device, non_blocking=True) for k, v in columns.items()}
        optimizer.zero_grad()
        parts = zip(*(values.chunk(accumulate) for values in batch.values()), strict=True)
        loss = sum(backward(model, dict(zip(batch, part, strict=True)), accumulate) for part in parts)
        optimizer.step()
        if device == "cpu" or step % _STEPS_BETWEEN_GPU_SYNCS == 0:
            workload.note_step(folder, step, loss.item())


def main(file: str, workers: int = 2, **options: Any) -> None:
    worker = partial(
        train, arrays=workload.as_arrays(pq.ParquetFile(file).read()), workers=workers, **options
    )
    pa.default_memory_pool().release_unused()
    torch.multiprocessing.start_processes(worker, nprocs=workers, start_method="fork")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
