"""The sizes that the estimate for large clusters starts from. It times nothing."""

import json
import pickle

import torch
from contenders import workload
from report import Report

from raytrainer._comm.group import Group
from raytrainer._engine.losses import Mean
from raytrainer._engine.optim.named import read_optimizers
from raytrainer._engine.step import StepReport
from raytrainer._engine.strategies.replicated.exchange import Exchange
from raytrainer._engine.strategies.replicated.owned_optimizers import OwnedOptimizers


def sizes(workers: int) -> dict[str, object]:
    """What rank 0 of that many sharded workers would plan for the 18M MLP."""
    model = workload.WORKS["18M MLP"].model()
    optimizers = read_optimizers(torch.optim.AdamW(model.parameters()))
    group = Group(0, workers)
    owned = OwnedOptimizers(model, optimizers, group, sharded=True, may_slice=True)
    buckets = Exchange(group, owned.trainable(list(optimizers.values())), owned.shards, sparse=()).buckets
    own = [bucket for bucket in buckets if bucket.owner == 0]
    number = 1 / 3
    note = {"norms": [number] * len(owned.tensors), "buffers": [], "scalars": [(0, {"loss": number})]}
    report = StepReport(64, [("loss", Mean(number, 64))], {"grad_norm": number, "lr": number})
    report.seconds = dict.fromkeys(("data", "forward", "backward", "exchange", "update"), number)
    return {
        "Buckets": len(buckets),
        "Mean bucket KiB": sum(4 * bucket.numel for bucket in buckets) / len(buckets) / 1024,
        "Messages that a worker sends": len(buckets) - len(own) + len(own) * (workers - 1),
        "Its note's bytes": len(json.dumps(note | {"unused": [], "halt": False})),
        "A step's report's bytes": len(pickle.dumps(report)),
    }


if __name__ == "__main__":
    Report("sizes").table("Workers", {str(workers): sizes(workers) for workers in (8, 64, 256, 1024)})
