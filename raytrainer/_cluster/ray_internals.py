"""Every use of a Ray API that has no public twin. Each has a test, so an upgrade of Ray shows here first."""

from collections.abc import Callable, Iterator
from typing import Any

import ray._private.ray_constants
import ray._private.state


def draining_nodes() -> set[str]:
    """The nodes that have been given notice, as by SIGTERM or a preemption."""
    return set(ray._private.state.state.get_draining_nodes())


def autoscaler_limits() -> dict[str, float]:
    """The most of each resource that the autoscaler may bring. Empty without an autoscaler."""
    return dict(ray._private.state.state.get_max_resources_from_cluster_config() or {})


def listen_on_loopback() -> Callable[[], None]:
    """Ray reads this switch at import, which has often happened already. Returns its undoing."""
    constants = ray._private.ray_constants
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    return lambda: setattr(constants, "ENABLE_RAY_CLUSTER", before)


def isolated_copy(dataset: Any) -> Any:
    """A data set shares its context with its parent and siblings, unless it is copied this way."""
    return type(dataset).copy(dataset, _deep_copy=True)


def execute(dataset: Any) -> tuple[Iterator[Any], Callable[[], None]]:
    """`iter_internal_ref_bundles`, and a way to stop it. Blocks until the first bundle is ready."""
    bundles, _, executor = dataset._execute_to_iterator(capture_executor=False)
    return bundles, (lambda: executor.shutdown(force=True)) if executor else (lambda: None)
