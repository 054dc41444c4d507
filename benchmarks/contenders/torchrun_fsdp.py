"""FSDP2 under torchrun, which restarts all workers after a failure. They go on from a distributed checkpoint."""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.run
import workload
from plain_torch import backward
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

SAVED_STEP = 2


def train(work: str, file: str, folder: str, workers: int) -> None:
    torch.set_num_threads(1)
    rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    dist.init_process_group("gloo", f"file://{folder}/store-{attempt}", rank=rank, world_size=workers)
    checkpoint = Path(folder, "checkpoint")
    resumes = (checkpoint / ".metadata").exists()
    with torch.device("meta" if resumes else "cpu"):  # A restart needs no initial values.
        model = workload.WORKS[work].model()
    for module in [*model.children(), model]:
        fully_shard(module)
    if resumes:
        model.to_empty(device="cpu")
    optimizer = torch.optim.AdamW(model.parameters(), workload.LEARNING_RATE, fused=True)

    def state() -> dict[str, object]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if resumes:
        dcp.load(saved := state(), checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    columns, rows = workload.as_arrays(pq.read_table(file)), workload.WORKS[work].rows_per_worker
    for step in itertools.count(SAVED_STEP + 1 if resumes else 1):
        began, start = time.time(), ((step - 1) * workers + rank) * rows
        optimizer.zero_grad()
        loss = backward(model, {k: torch.tensor(v[start : start + rows]) for k, v in columns.items()}, 1)
        optimizer.step()
        workload.note_step(folder, step, loss.item(), began)
        if step == SAVED_STEP:
            dcp.save(state(), checkpoint_id=checkpoint)


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    if "RANK" in os.environ:
        train(**options)
    else:
        flags = ["--standalone", "--local-addr=127.0.0.1", "--max-restarts=99"]
        torch.distributed.run.main([*flags, f"--nproc-per-node={options['workers']}", *sys.argv])
