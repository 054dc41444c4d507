"""Decides how many workers to ask for, on which device and with what. Pure functions."""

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
    """What a Ray cluster offers."""

    resources: Mapping[str, float]
    nodes: int = 1
    may_grow: bool = False
    """Whether it looks as if it had an autoscaler."""
    own_cores: int | None = None
    """Set where Ray was started for this run, so that nothing will ever join it."""
    has_mps: bool = False
    held_by_caller: Mapping[str, float] = field(default_factory=dict)
    """Set where the caller is a Ray task or actor, such as a Tune trial."""
    reserved: Sequence[Mapping[str, float]] = ()
    """The bundles of the caller's placement group, if that captures its children."""


@dataclass(frozen=True)
class Placement:
    least: int
    most: int
    device: str
    resources: dict[str, float]
    threads: int
    leaves_cpu: bool
    """Whether Ray Data still finds a CPU once all workers run."""
    spares_cpu: bool = False
    """Whether the workers must leave Ray Data one throughout."""
    where: Literal["anywhere", "beside the caller", "in the caller's reserve"] = "anywhere"

    def wanted(self, cpus: float) -> int:
        """How many workers to ask for while the cluster has this many CPUs."""
        each = self.resources["CPU"]
        return (
            max(self.least, min(self.most, int((cpus - 1) / each + 1e-9)))
            if self.spares_cpu and each
            else self.most
        )

    def shortfall(self, cpus: float) -> list[dict[str, float]]:
        """Room to ask an autoscaler for, since a further actor would only take the lazy data set's CPU."""
        each = self.resources["CPU"]
        if not self.spares_cpu or not each or cpus >= self.most * each + 1 - 1e-9:
            return []
        return [self.resources] * (self.wanted(cpus) < self.most) + [{"CPU": 1}]


def place(cluster: Cluster, capacity: Capacity, *, streams: bool) -> Placement:
    """With `streams`, Ray Data needs a CPU throughout: where actors hold them all, it waits without a word."""
    if spare := _spare_reserve(capacity):
        return _place_in_reserve(cluster, spare)
    placement = _place_on_cluster(cluster, capacity, streams)
    return _place_beside_caller(placement, cluster, capacity.held_by_caller)


def place_predictors(cluster: Cluster, capacity: Capacity) -> Placement:
    """On one machine they reserve no CPU, so that whatever consumes them leaves their input one."""
    placement = place(cluster, capacity, streams=True)
    if capacity.nodes > 1 or "CPU" in cluster.resources:
        return placement
    return replace(placement, resources=placement.resources | {"CPU": 0})


def _spare_reserve(capacity: Capacity) -> dict[str, float]:
    """The caller lives in the first bundle, which may be empty and then isn't listed."""
    bundles = capacity.reserved[1 if capacity.held_by_caller else 0 :]
    return {name: sum(bundle.get(name, 0) for bundle in bundles) for each in bundles for name in each}


def _place_in_reserve(cluster: Cluster, spare: Mapping[str, float]) -> Placement:
    placement = _place_on_cluster(cluster, Capacity(spare, nodes=0), streams=False)
    _check_fits(placement.least, placement.resources, spare, "the trial's placement group", "reserve more")
    fitting = [int(spare[name] // amount) for name, amount in placement.resources.items() if amount]
    return replace(
        placement, most=min([placement.most, *fitting]), leaves_cpu=True, where="in the caller's reserve"
    )


def _place_beside_caller(placement: Placement, cluster: Cluster, held: Mapping[str, float]) -> Placement:
    """Tune fills a cluster with trials. Workers that asked for more would wait for each other forever."""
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
        resources["CPU"] = (
            math.floor(100 * (cpus - 1) / most) / 100
        )  # one machine: its workers share the CPUs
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
