"""Time a step of `rt.fit`, at its defaults, beside DDP: 18M-parameter MLP, AdamW, 2 workers of one thread.

The contenders take turns, so a busy moment of the machine falls on all of them.
"""

import contextlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
import workload

import raytrainer as rt

WORKERS, WARM_UP_STEPS, LAST_STEPS = 2, 10, 10
BATCH = WORKERS * workload.ROWS_PER_WORKER
Measurement = tuple[float, float]
"""Milliseconds a step, and the mean loss of the last steps."""


class Timed(rt.Task):
    def __init__(self, steps: int, clock_file: Path) -> None:
        super().__init__()
        self.net, self.steps, self.clock_file = workload.mlp(), steps, clock_file

    def compute_loss(self, batch: Any) -> torch.Tensor:
        return F.cross_entropy(self.net(batch["image"]), batch["label"])

    def configure_optimizers(self, total_steps: int) -> Any:
        return torch.optim.AdamW(self.parameters(), workload.LEARNING_RATE)

    def run_step(self, step: Any) -> None:
        super().run_step(step)
        if step.index + 1 in (WARM_UP_STEPS, self.steps):
            with self.clock_file.open("a") as clock:
                print(time.time(), file=clock)


def ours(
    optimize: Literal["main", "sharded"], steps: int, scratch: Path, bitwise: bool = False
) -> Measurement:
    with contextlib.redirect_stdout(io.StringIO()):
        result = rt.fit(
            partial(Timed, steps, scratch / "clock"),
            workload.table(steps * BATCH),
            plan=rt.Plan(
                batch_size=BATCH,
                micro_batch_size=workload.ROWS_PER_WORKER,
                steps=steps,
                shuffle=False,
                bitwise=bitwise,
            ),
            cluster=rt.Cluster(workers=WORKERS, optimize=optimize, device="cpu", resources={"CPU": 1}),
            run=rt.Run(storage=str(scratch), tracking_uri=f"sqlite:///{scratch.parent}/mlflow.db"),
        )
    times = list(map(float, (scratch / "clock").read_text().split()))
    return 1000 * (max(times) - min(times)) / (steps - WARM_UP_STEPS), result.metrics["train/loss"]


def ddp(tuned: bool, steps: int, scratch: Path) -> Measurement:
    torch.multiprocessing.spawn(_ddp_worker, (tuned, steps, scratch), WORKERS)
    milliseconds, loss = json.loads((scratch / "result").read_text())
    return milliseconds, loss


def _ddp_worker(rank: int, tuned: bool, steps: int, scratch: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=WORKERS)
    model = torch.nn.parallel.DistributedDataParallel(workload.mlp(), gradient_as_bucket_view=tuned)
    optimizer = torch.optim.AdamW(model.parameters(), workload.LEARNING_RATE, fused=tuned or None)
    images, labels = (
        torch.from_numpy(a).unflatten(0, (steps, WORKERS, -1)) for a in workload.arrays(steps * BATCH)
    )
    losses, ends = [], []
    for step in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images[step, rank]), labels[step, rank])
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        ends.append(time.time())
    last = torch.stack(losses[-LAST_STEPS:]).mean() / WORKERS
    dist.all_reduce(last)
    if rank == 0:
        milliseconds = 1000 * (ends[-1] - ends[WARM_UP_STEPS - 1]) / (steps - WARM_UP_STEPS)
        (scratch / "result").write_text(json.dumps([milliseconds, last.item()]))
    dist.destroy_process_group()


CONTENDERS: dict[str, Callable[[int, Path], Measurement]] = {
    "DDP, defaults": partial(ddp, False),
    "DDP, fused optimizer and bucket views": partial(ddp, True),
    "raytrainer, sharded": partial(ours, "sharded"),
    "raytrainer, main": partial(ours, "main"),
    "raytrainer, sharded, bitwise": partial(ours, "sharded", bitwise=True),
}


def main(steps: int = 70, repeats: int = 3) -> None:
    """Print each contender's median time and spread. `steps` must be a multiple of 10."""
    measured: dict[str, list[Measurement]] = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(repeats):
            for name, contender in CONTENDERS.items():
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    measured[name].append(contender(steps, Path(scratch)))
    baseline = statistics.median(milliseconds for milliseconds, _ in measured["DDP, defaults"])
    print("| Contender | ms a step | Range | Speed over default DDP | Last loss |\n|---|---|---|---|---|")
    for name, runs in measured.items():
        times, losses = zip(*runs, strict=True)
        median = statistics.median(times)
        spread = f"{min(times):.0f}-{max(times):.0f}"
        print(f"| {name} | {median:.0f} | {spread} | {baseline / median:.2f}x | {losses[0]:.4f} |")
    all_losses = [loss for runs in measured.values() for _, loss in runs]
    if max(all_losses) > 1.05 * min(all_losses):
        raise SystemExit("The contenders' losses differ by more than 5%, so they did not do the same work.")


if __name__ == "__main__":
    rt.launch(main)
