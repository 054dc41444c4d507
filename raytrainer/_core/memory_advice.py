"""What to try when memory runs out, given the settings and the moment at which it did."""

from dataclasses import dataclass
from typing import Literal

from raytrainer._core.settings import Plan

Stage = Literal["build", "state", "passes", "validation", "copies"]
"""Building the task; making, loading or updating the state; forward and backward; validating; saving."""

_MODES = {
    "sharded": "shard the optimizer's state (--cluster.optimize sharded)",
    "fully_sharded": "shard the weights and gradients (--cluster.optimize fully_sharded)",
}
_CHECKPOINTING = "use activation checkpointing in the task (torch.utils.checkpoint, use_reentrant=False)"
_SMALLER_UNITS = "gather less at once, by returning smaller modules from Task.configure_sharding"
_OFFLOAD = "keep the optimizer's state in host memory (--cluster.offload-optimizer)"
_NO_OFFLOAD = "keep the optimizer's state on the GPU (--cluster.no-offload-optimizer)"
_NO_SNAPSHOTS = "turn snapshots off (--cluster.no-snapshots)"
_FEWER_ON_A_NODE = "put fewer workers on each node (--cluster.workers, or more CPUs in --cluster.resources)"
_MORE_MEMORY = "use machines with more memory"


@dataclass(frozen=True)
class MemorySettings:
    """The settings that decide how much memory a worker needs."""

    plan: Plan
    optimize: str
    on_gpu: bool
    snapshots: bool = False
    offload: bool = False
    trains: bool = True

    def advice(self, stage: Stage, workers: int, *, on_host: bool) -> str:
        """Sentences that name the remedies, the likeliest first. `on_host` is false for a GPU's memory."""
        return _as_sentences(self._remedies(stage, workers, on_host))

    def advice_for_a_full_node(self) -> str:
        """For workers that don't fit the memory that they share. More of them there would need more."""
        return _as_sentences(
            [_FEWER_ON_A_NODE] + [_MODES["fully_sharded"]] * (self.optimize != "fully_sharded")
        )

    def _remedies(self, stage: Stage, workers: int, on_host: bool) -> list[str]:
        is_fully_sharded = self.optimize == "fully_sharded"
        sharing = [_FEWER_ON_A_NODE] * (on_host and workers > 1)
        if stage == "build":
            return [_MODES["fully_sharded"]] * (not is_fully_sharded) + sharing
        copies = [_NO_SNAPSHOTS] * (on_host and self.snapshots and workers > 1)
        if on_host and self.on_gpu:  # The weights and the activations are on the GPU.
            return copies + [_NO_OFFLOAD] * self.offload + sharing
        state = self._for_state(workers) + [_SMALLER_UNITS] * is_fully_sharded
        if stage == "copies":
            return copies + state + sharing
        if stage == "state":
            return state + copies + sharing
        checkpointing = [_CHECKPOINTING] * (stage == "passes")
        return self._for_activations(checkpointing, state) + copies + sharing

    def _for_activations(self, checkpointing: list[str], state: list[str]) -> list[str]:
        rows = self.plan.micro_batch_size or self.plan.batch_size
        lower = (
            f"lower Plan.micro_batch_size (--plan.micro-batch-size {rows // 2})"
            if self.trains
            else f"pass a lower micro_batch_size, such as {rows // 2}"
        )
        return [lower] * (rows > 1) + checkpointing + state

    def _for_state(self, workers: int) -> list[str]:
        order = ["main", *_MODES]
        modes = [_MODES[mode] for mode in order[order.index(self.optimize) + 1 :]]
        if not self.trains:
            modes = modes[-1:]
        if workers == 1:  # Sharding saves nothing on one worker.
            modes = [f"{mode} over several workers (--cluster.workers)" for mode in modes]
        more_help = self.optimize == "fully_sharded" or (self.trains and self.optimize == "sharded")
        more = [f"use more than {workers} worker{'s' * (workers > 1)} (--cluster.workers)"] * more_help
        offload = [_OFFLOAD] * (self.on_gpu and self.trains and not self.offload)
        return offload + more + modes if workers == 1 else modes + offload + more


def _as_sentences(remedies: list[str]) -> str:
    first, *others = [*remedies, _MORE_MEMORY]
    otherwise = f" If that isn't enough: {'; '.join(others)}." if others else ""
    return f"{first[0].upper()}{first[1:]}.{otherwise}"


def in_units(size: float) -> str:
    """A number of bytes, such as "1.5 GiB"."""
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size / 1024:,.1f} KiB"
