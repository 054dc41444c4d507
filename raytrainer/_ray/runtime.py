"""Connects to Ray or starts a local instance, and reports the cluster's resources."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer._core.errors import ClusterError
from raytrainer._core.settings import Cluster
from raytrainer._ray import internals
from raytrainer._ray.placement import Capacity, Placement

_CPUS_FOR_DATA = 2
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on loopback only, on any system.
    "RAY_USAGE_STATS_ENABLED": "0",
}
# Without a spare core, Ray's background work interrupts one worker, and all the others wait for it.
_LESS_HOUSEKEEPING = {
    "RAY_enable_metrics_collection": "0",  # No dashboard reads them.
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # Poll for log files at 2 Hz instead of 10 Hz.
    "RAY_num_workers_soft_limit": "0",  # Idle processes poll too, so end them after the time below.
    "RAY_idle_worker_killing_time_threshold_ms": "10000",
}


@contextmanager
def connected(cluster: Cluster) -> Iterator[bool]:
    """Connect to Ray for the length of the context. Yield whether a local Ray was started for it."""
    if ray.is_initialized():
        yield False
        return
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        yield _start(cluster, stack)


def connect_for_good(cluster: Cluster) -> bool:
    """Like `connected`, but stay connected until the process ends, for results that live in Ray."""
    with ExitStack() as stack:
        return not ray.is_initialized() and _start(cluster, stack)


def capacity(*, own: bool) -> Capacity:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    context, group = ray.get_runtime_context(), ray.util.get_current_placement_group()
    captured = group is not None and context.should_capture_child_tasks_in_placement_group
    return Capacity(
        ray.cluster_resources(),
        len(nodes),
        not own and internals.has_managed_nodes(),
        min(usable_cores(), torch.get_num_threads()) if own else None,
        has_mps=len(nodes) == 1 and torch.backends.mps.is_available(),
        held_by_caller=internals.held_by_this_process(),
        reserved=group.bundle_specs if group and captured else (),
    )


def resource_options(placement: Placement) -> dict[str, Any]:
    named, amounts = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}, placement.resources
    options: dict[str, Any] = {option: amounts[name] for name, option in named.items() if name in amounts}
    return options | {"resources": {name: amount for name, amount in amounts.items() if name not in named}}


def actor_options(placement: Placement) -> dict[str, Any]:
    options = resource_options(placement)
    if placement.where == "anywhere":  # Otherwise the actors would inherit the caller's placement group.
        options["scheduling_strategy"] = "DEFAULT"
    elif placement.where == "beside the caller":
        options = preferring(ray.get_runtime_context().get_node_id()) | options
    return options


def preferring(node_id: str) -> dict[str, Any]:
    """Return actor options that prefer a node. They ask for one byte, or Ray would ignore the preference."""
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=True), "memory": 1}


def _start(cluster: Cluster, stack: ExitStack) -> bool:
    address = os.environ.get("RAY_ADDRESS") or "local"
    try:
        if address == "local":
            unless_set = {name: os.environ.get(name, value) for name, value in _LESS_HOUSEKEEPING.items()}
            stack.enter_context(_environment(unless_set | _LOCAL_ENVIRONMENT))
            stack.enter_context(internals.starting_privately())
            ray.init(
                address, include_dashboard=False, logging_level=logging.ERROR, **_local_resources(cluster)
            )
        else:
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        remedy = "See Ray's logs." if address == "local" else "Check RAY_ADDRESS, or unset it to work here."
        raise ClusterError(f"Can't start or reach Ray at {address!r}: {error}\n{remedy}") from None
    return address == "local"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _local_resources(cluster: Cluster) -> dict[str, Any]:
    """Give a local Ray enough logical CPUs for all workers and for Ray Data, however few cores there are."""
    workers = cluster.workers[1] if isinstance(cluster.workers, tuple) else cluster.workers
    count = max(1, torch.cuda.device_count()) if workers is None else workers
    return {
        "num_cpus": max(usable_cores(), math.ceil(count * cluster.resources.get("CPU", 1)) + _CPUS_FOR_DATA)
    }


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
