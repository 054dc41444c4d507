"""Uses the Ray that `fit` is called in, or starts one for as long as it runs."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import torch

from raytrainer._cluster import ray_internals
from raytrainer._errors import ClusterError
from raytrainer._secrets import redact
from raytrainer._settings import Cluster

_CPUS_FOR_DATA = 2
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on any system
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def connected(cluster: Cluster) -> Iterator[bool]:
    """Yields whether this Ray was started here, and so has the machine to itself."""
    if ray.is_initialized():
        yield False
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            if address == "local":
                stack.enter_context(_environment(_LOCAL_ENVIRONMENT))
                stack.enter_context(ray_internals.starting_privately())
                ray.init(
                    address, include_dashboard=False, logging_level=logging.ERROR, **_local_resources(cluster)
                )
            else:
                ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            remedy = (
                "See Ray's logs." if address == "local" else "Check RAY_ADDRESS, or unset it to train here."
            )
            raise ClusterError(
                redact(f"Can't start or reach Ray at {address!r}: {error}\n{remedy}")
            ) from None
        yield address == "local"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _local_resources(cluster: Cluster) -> dict[str, Any]:
    """Logical CPUs for all the workers and for Ray Data, however few cores there are."""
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
