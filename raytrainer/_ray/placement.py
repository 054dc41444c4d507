"""Pure functions that decide how many workers to ask for, on which device and with which resources."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from raytrainer._core.errors import ClusterError, ConfigError
from raytrainer._core.settings import Cluster

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capacity:
    """The resources that a Ray cluster offers to this run."""

    resources: Mapping[str, float]
    nodes: int = 1
    may_grow: bool = False
    """Whether the cluster appears to have an autoscaler."""
    own_cores: int | None = None
    """The machine's usable cores, if this run started Ray itself. No other node will join then."""
    has_mps: bool = False
    held_by_caller: Mapping[str, float] = field(default_factory=dict)
    """The caller's own resources, if it is a Ray task or actor such as a Tune trial."""
    reserved: Sequence[Mapping[str, float]] = ()
    """The bundles of the caller's placement group, if its child actors are scheduled in that group."""


@dataclass(frozen=True)
class Placement:
    """How many workers to run (`least` to `most`), what each one gets, and where they are scheduled."""

    least: int
    most: int
    device: str
    resources: dict[str, float]
    threads: int
    leaves_cpu: bool
    """Whether a CPU is still free for Ray Data once all workers run."""
    spares_cpu: bool = False
    """Whether the workers must keep a CPU free for Ray Data during the whole run."""
    where: Literal["anywhere", "beside the caller", "in the caller's reserve"] = "anywhere"

    def wanted(self, cpus: float) -> int:
        """Return how many workers to ask for while the cluster has this many CPUs."""
        each = self.resources["CPU"]
        return (
            max(self.least, min(self.most, int((cpus - 1) / each + 1e-9)))
            if self.spares_cpu and each
            else self.most
        )

    def shortfall(self, cpus: float) -> list[dict[str, float]]:
        """Return the bundles to request from an autoscaler when another actor would take Ray Data's last CPU."""
        each = self.resources["CPU"]
        if not self.spares_cpu or not each or cpus >= self.most * each + 1 - 1e-9:
            return []
        return [self.resources] * (self.wanted(cpus) < self.most) + [{"CPU": 1}]


def place(cluster: Cluster, capacity: Capacity, *, streams: bool) -> Placement:
    """Decide the placement of the workers.

    With `streams`, a CPU is kept free for Ray Data, which hangs silently if actors hold all of them.
    """
    if spare := _unused_bundle_resources(capacity):
        return _place_in_placement_group(cluster, spare)
    placement = _place_on_cluster(cluster, capacity, streams)
    return _place_beside_caller(placement, cluster, capacity.held_by_caller)


def place_predictors(cluster: Cluster, capacity: Capacity) -> Placement:
    """Place the workers of `predict`. On one machine they reserve no CPU, so that reading can't be starved."""
    placement = place(cluster, capacity, streams=True)
    if capacity.nodes > 1 or "CPU" in cluster.resources:
        return placement
    return replace(placement, resources=placement.resources | {"CPU": 0})


def _unused_bundle_resources(capacity: Capacity) -> dict[str, float]:
    """Sum the placement group's bundles, except the caller's own. Ray omits that one if it is empty."""
    bundles = capacity.reserved[1 if capacity.held_by_caller else 0 :]
    return {name: sum(bundle.get(name, 0) for bundle in bundles) for each in bundles for name in each}


def _place_in_placement_group(cluster: Cluster, spare: Mapping[str, float]) -> Placement:
    placement = _place_on_cluster(cluster, Capacity(spare, nodes=0), streams=False)
    _check_fits(placement.least, placement.resources, spare, "the trial's placement group", "reserve more")
    fitting = [int(spare[name] // amount) for name, amount in placement.resources.items() if amount]
    return replace(
        placement, most=min([placement.most, *fitting]), leaves_cpu=True, where="in the caller's reserve"
    )


def _place_beside_caller(placement: Placement, cluster: Cluster, held: Mapping[str, float]) -> Placement:
    """Let the workers share the CPUs of the calling task or Tune trial.

    Tune fills the cluster with trials, so workers that asked for CPUs of their own would wait forever.
    """
    if held.get("GPU") and placement.resources.get("GPU"):
        raise ConfigError(
            "The calling trial or task holds a GPU, which its workers can't use. Train on it with "
            "Cluster(workers=0), or give the GPUs to further bundles: "
            "tune.PlacementGroupFactory([{'CPU': 1}, {'CPU': 1, 'GPU': 1}])."
        )
    if not held.get("CPU") or "CPU" in cluster.resources:
        return placement
    return replace(
        placement,
        resources=placement.resources | {"CPU": 0},
        threads=max(1, int(held["CPU"] // placement.most)),
        leaves_cpu=True,
        where="anywhere" if placement.device == "cuda" else "beside the caller",
    )


def _place_on_cluster(cluster: Cluster, capacity: Capacity, streams: bool) -> Placement:
    device = _choose_device(cluster, capacity)
    resources = {"CPU": 1.0, **({"GPU": 1.0} if device == "cuda" else {}), **cluster.resources}
    workers = cluster.workers
    if workers is None:
        workers = (
            max(1, int(capacity.resources.get("GPU", 0) // (resources["GPU"] or 1)))
            if device == "cuda"
            else 1
        )
    least, most = workers if isinstance(workers, tuple) else (workers, workers)
    cpus = capacity.resources.get("CPU", 0)
    fixed = not capacity.may_grow
    if (
        fixed
        and capacity.nodes == 1
        and cpus >= 1
        and "CPU" not in cluster.resources
        and least + streams > cpus
    ):
        # A single machine has too few CPUs, so each worker reserves a fraction of one.
        resources["CPU"] = math.floor(100 * (cpus - 1) / most) / 100
    if capacity.own_cores is not None:
        _check_fits(least, resources, capacity.resources, "this machine", "set RAY_ADDRESS to use a cluster")
    leaves_cpu = cpus - most * resources["CPU"] >= 1
    if streams and fixed and resources["CPU"] and 0 <= cpus - least * resources["CPU"] < 1 - 1e-9:
        raise ClusterError(
            f"{least} workers would hold all {cpus:g} CPUs of the cluster, and the lazy data set needs one. "
            "Ask for fewer workers, lower Cluster(resources={'CPU': ...}), or pass dataset.materialize()."
        )
    share_of_cores = 1 if "CPU" in cluster.resources else (capacity.own_cores or 1) // most
    threads = max(1, int(resources["CPU"]), share_of_cores)
    return Placement(least, most, device, resources, threads, leaves_cpu, spares_cpu=streams)


def _choose_device(cluster: Cluster, capacity: Capacity) -> str:
    if cluster.device != "auto":
        return cluster.device
    if cluster.resources.get("GPU", capacity.resources.get("GPU", 0)) > 0:
        return "cuda"
    if "GPU" not in cluster.resources and capacity.may_grow:
        remedy = "Set Cluster(device='cuda') or Cluster(device='cpu'), or the flag --cluster.device."
        if not capacity.resources.get("CPU"):
            raise ConfigError(
                f"This cluster has no worker node yet, so device='auto' can't tell whether GPUs will come. {remedy}"
            )
        log.warning(
            "Training on CPUs: the cluster has no GPU now, though an autoscaler may bring some. %s", remedy
        )
    return "mps" if capacity.has_mps and cluster.workers in (None, 1, (1, 1)) else "cpu"


def _check_fits(
    workers: int, each: Mapping[str, float], offered: Mapping[str, float], host: str, remedy: str
) -> None:
    for name, amount in each.items():
        if workers * amount > (have := offered.get(name, 0)):
            raise ClusterError(
                f"{workers} workers need {workers * amount:g} {name}, and {host} has {have:g}. Change "
                f"Cluster.workers, device or resources, or {remedy}."
            )
