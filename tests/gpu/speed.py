"""One worker's speed beside a bare torch loop on the same GPU, with a transformer of GPT-2's size in bfloat16."""

import statistics
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import nn

import raytrainer as rt
from support.gpu import DEVICE, SIMULATED

LAYERS, WIDTH, TOKENS, VOCABULARY = (1, 64, 8, 64) if SIMULATED else (12, 768, 1024, 8192)
ROWS, MICRO_ROWS = (16, 8) if SIMULATED else (64, 8)
WARM_UP_STEPS, TIMED_STEPS, REPEATS = 2, 6, 3
STEPS = WARM_UP_STEPS + TIMED_STEPS


class Transformer(rt.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layer = {"dropout": 0, "batch_first": True, "norm_first": True}
        layers = [nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, **layer) for _ in range(LAYERS)]
        self.net = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
        self.marks = []

    def compute_loss(self, batch):
        return F.cross_entropy(self.net(batch["x"]).flatten(0, 1), batch["x"].flatten())

    def configure_optimizers(self, total_steps):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)

    def run_step(self, step):
        super().run_step(step)
        self.mark(step.index + 1)

    def mark(self, steps):
        if steps in (WARM_UP_STEPS, STEPS):
            torch.accelerator.synchronize()
            self.marks.append(time.perf_counter())


def bare_loop(tokens):
    """The seconds of the timed steps, and the last one's loss. It waits for the GPU only to read the clock."""
    task = Transformer().to(DEVICE)
    optimizer = task.configure_optimizers(STEPS)
    pinned = torch.empty_like(tokens, pin_memory=True).copy_(tokens)
    for step, rows in enumerate(pinned.split(ROWS), start=1):
        optimizer.zero_grad()
        losses = []
        for part in rows.split(MICRO_ROWS):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = task.compute_loss({"x": part.to(DEVICE, non_blocking=True)}) * (MICRO_ROWS / ROWS)
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        task.mark(step)
    return np.ptp(task.marks), sum(losses).item()


def one_worker(tokens):
    task = Transformer()
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(tokens.numpy().ravel(), TOKENS)})
    plan = rt.Plan(batch_size=ROWS, micro_batch_size=MICRO_ROWS, epochs=1, shuffle=False, precision="bf16")
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        run = rt.Run(storage=folder, track=False, log_every=1)
        result = rt.fit(lambda: task, table, plan=plan, cluster=rt.Cluster(workers=0, device="cuda"), run=run)
    return np.ptp(task.marks), result.metrics["train/loss"]


def speed_over_a_bare_loop():
    """The median over the repeats, in each of which the two take turns."""
    tokens = torch.from_numpy(np.random.default_rng(0).integers(0, VOCABULARY, (STEPS * ROWS, TOKENS)))
    ratios = []
    for _ in range(REPEATS):
        (theirs, their_loss), (ours, our_loss) = bare_loop(tokens), one_worker(tokens)
        if abs(our_loss / their_loss - 1) > 0.02:
            raise SystemExit(f"The losses are {our_loss} and {their_loss}, so the two did different work.")
        ratios.append(theirs / ours)
    return statistics.median(ratios)
