"""Workers of unequal speed, under raytrainer or DDP. Sleep stands in for the device, and the model is tiny."""

import itertools
import json
import os
import sys
import time
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ours
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import workload

import raytrainer as rt

ROWS_IN_A_MICRO_BATCH = 8


class Sleeping(ours.Noted):
    def __init__(self, work: str, folder: str, seconds: list[float]) -> None:
        super().__init__(work, folder)
        self.seconds = seconds[_claim_number(folder, len(seconds))]

    def compute_loss(self, batch: Any) -> torch.Tensor:
        time.sleep(self.seconds)
        return super().compute_loss(batch)


def _claim_number(folder: str, count: int) -> int:
    """A task doesn't know its rank, so each process takes the first number that is free."""
    for number in range(count):
        with suppress(FileExistsError):
            os.mkdir(f"{folder}/worker-{number}")
            return number
    raise RuntimeError("a worker was replaced")


def train_with_ddp(
    rank: int, work: str, file: str, folder: str, seconds: list[float], micro_batches: int
) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=len(seconds))
    model = torch.nn.parallel.DistributedDataParallel(
        workload.WORKS[work].model(), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), workload.LEARNING_RATE, fused=True)
    x, y = map(torch.from_numpy, workload.as_arrays(pq.ParquetFile(file).read()).values())
    rows = micro_batches * ROWS_IN_A_MICRO_BATCH
    steps = torch.arange(len(y) // rows * rows).view(
        -1, len(seconds), micro_batches // len(seconds), ROWS_IN_A_MICRO_BATCH
    )
    for step, parts in enumerate(itertools.cycle(steps[:, rank]), 1):
        optimizer.zero_grad()
        total = 0.0
        for number, part in enumerate(parts, 1):
            with nullcontext() if number == len(parts) else model.no_sync():
                time.sleep(seconds[rank])
                loss = workload.loss_of(model, {"x": x[part], "y": y[part]}) / len(parts)
                loss.backward()
            total += loss.item()
        optimizer.step()
        workload.note_step(folder, step, total)


def main(
    work: str,
    file: str,
    folder: str,
    seconds: list[float],
    micro_batches: int,
    ddp: bool = False,
    bitwise: bool = False,
    **cluster: Any,
) -> None:
    """`seconds` has each worker's sleep in a micro-batch."""
    torch.set_num_threads(1)
    if ddp:
        arguments = work, file, folder, seconds, micro_batches
        torch.multiprocessing.start_processes(train_with_ddp, arguments, len(seconds), start_method="fork")
        return
    rows = ROWS_IN_A_MICRO_BATCH
    rt.fit(
        partial(Sleeping, work, folder, seconds),
        file,
        plan=rt.Plan(
            batch_size=micro_batches * rows,
            micro_batch_size=rows,
            epochs=1000,
            shuffle=False,
            bitwise=bitwise,
        ),
        cluster=rt.Cluster(workers=len(seconds), device="cpu", **cluster),
        run=rt.Run(storage=folder, tracking_uri=f"sqlite:///{Path(folder).parent}/mlflow.db"),
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
