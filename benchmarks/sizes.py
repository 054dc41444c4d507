"""Extrapolate from the last run of `scaling` to large clusters. Every figure here is computed, and none is timed."""

import json
from typing import Any

import numpy as np
import torch
from contenders import workload
from report import FOLDER, Report
from scaling import BUSIEST, DEVICE_SECONDS, DRIVER, STEPS, USUAL

import raytrainer as rt
from raytrainer._comm.group import Group
from raytrainer._comm.tree import neighbors_of
from raytrainer._engine.optim.named import read_optimizers
from raytrainer._engine.strategies.replicated.exchange import Exchange
from raytrainer._engine.strategies.replicated.owned_optimizers import OwnedOptimizers

# A snapshot calls each worker to take it and to train on. A recovery calls it to leave, to join, to list its
# snapshot's parts, to load them and to train on.
_CALLS_PER_SNAPSHOT, _CALLS_PER_RECOVERY = 2, 5
_SNAPSHOTS_SHARE_OF_TIME = 0.01


def hops(workers: int) -> int:
    """Up one half of the tree, across to the other root, and down the other half."""

    def height(rank: int) -> int:
        return max((1 + height(child) for child in neighbors_of(rank, workers).children), default=0)

    return height(0) + 1 + height(neighbors_of(0, workers).parent)


def extrapolate(measured: dict[str, Any], workers: int, hop_ms: float) -> dict[str, Any]:
    """For hosts that don't share cores, and an owner that exchanges gloo messages with every peer."""
    counts = sorted(map(int, measured))
    largest = measured[str(counts[-1])]
    peer_ms = (largest[BUSIEST] - largest[USUAL]) / (counts[-1] - 1)
    # Each further worker gets one more heartbeat a second, so the slope is also the time of a call.
    call_ms, idle_ms = np.polyfit(counts, [measured[str(count)][DRIVER] for count in counts], 1)

    def host_ms(count: int) -> float:
        return largest[USUAL] + (count - 1) * peer_ms + hops(count) * hop_ms

    device_ms, call_all_seconds = 1000 * DEVICE_SECONDS, workers * call_ms / 1000
    return {
        "Hops of the agreement": hops(workers),
        "ms a step": device_ms + host_ms(workers),
        "Step rate over that of 4": f"{(device_ms + host_ms(4)) / (device_ms + host_ms(workers)):.0%}",
        f"{DRIVER}, at most": idle_ms + workers * call_ms,
        "Its calls for a recovery, seconds": _CALLS_PER_RECOVERY * call_all_seconds,
        "Seconds between snapshots, at least": _CALLS_PER_SNAPSHOT
        * call_all_seconds
        / _SNAPSHOTS_SHARE_OF_TIME,
    }


def traffic(work: str, workers: int, gigabits: float) -> dict[str, Any]:
    """What the busiest of that many sharded workers would send in a step, from the owners that it would plan."""
    with torch.device("meta"):
        model = workload.WORKS[work].model()
    optimizers, group = read_optimizers(torch.optim.AdamW(model.parameters())), Group(0, workers)
    owned = OwnedOptimizers(model, optimizers, group, sharded=True, may_slice=True)
    exchange = Exchange(group, owned.trainable(list(optimizers.values())), owned.shards, sparse=())
    owners, sizes = np.transpose([(bucket.owner, bucket.nbytes) for bucket in exchange.buckets])
    # It sends the others' gradients once, and its own weights to every peer.
    sent = sizes.sum() + (workers - 2) * np.bincount(owners, sizes).max()
    return {
        "Stripes": len({shard.stripe for shard in owned.shards}),
        "Messages on gloo": int(len(owners) + (workers - 2) * np.bincount(owners).max()),
        "MB": sent / 1e6,
        f"ms at {gigabits:g} Gbit/s": 8 * sent / gigabits / 1e6,
    }


def main(
    sizes: tuple[int, ...] = (32, 256, 1024),
    work: str = "100M decoder",
    hop_ms: float = 0.1,
    gigabits: float = 25,
) -> None:
    """Computes what large clusters would spend on a step and on a recovery.

    Args:
        work: The model whose messages are counted.
        hop_ms: The network's assumed latency.
        gigabits: Its assumed speed, per second.
    """
    file = FOLDER / "scaling.json"
    if not file.exists() or len(measured := json.loads(file.read_text())[STEPS]) < 2:
        raise SystemExit(
            "This extrapolates from measurements. Run `make bench-scaling` first, with two sizes or more."
        )
    report = Report("sizes")
    report.table("Workers, computed", {str(count): extrapolate(measured, count, hop_ms) for count in sizes})
    report.table(f"{work}, computed", {str(count): traffic(work, count, gigabits) for count in sizes})


if __name__ == "__main__":
    rt.launch(main)
