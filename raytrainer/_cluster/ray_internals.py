"""Every use of a Ray API that has no public twin. Each has a test, so an upgrade of Ray shows here first."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import ray._private.ray_constants
import ray._private.services
import ray._private.state
import ray._private.worker

_LOSS_NOTICE = re.compile("A worker died or was killed|has been marked dead|Task _ReaderActor.read failed")
_DATA_HELPERS = {
    "datasets_stats_actor": "_dataset_stats_actor",
    "AutoscalingCoordinator": "AutoscalingCoordinator",
}


def draining_nodes() -> set[str]:
    """The nodes that have been given notice, as by SIGTERM or a preemption."""
    return set(ray._private.state.state.get_draining_nodes())


def has_managed_nodes() -> bool:
    """Whether KubeRay or Ray's launcher made a node, so that more may come. Ray doesn't tell of what kinds."""
    worker: Any = ray._private.worker.global_worker
    return any(node.instance_id for node in worker.gcs_client.get_all_node_info().values())


def held_by_this_process() -> dict[str, float]:
    """What Ray has set aside for the task or actor that is running. A driver has nothing."""
    context = ray.get_runtime_context()
    return dict(context.get_assigned_resources()) if context.worker.mode == ray.WORKER_MODE else {}


@contextmanager
def starting_privately() -> Iterator[None]:
    """A Ray that starts inside listens on loopback only, calls nobody, and has process groups of its own."""
    constants, services = ray._private.ray_constants, ray._private.services
    with ExitStack() as stack:
        # Ray reads this switch from the environment at import, which has often happened already.
        stack.enter_context(patch.object(constants, "ENABLE_RAY_CLUSTER", False))
        # With the dashboard off, its process would still start, and ask the cloud's metadata addresses where it is.
        stack.enter_context(patch.object(services, "start_api_server", lambda *_, **__: ("", None)))
        # `timeout` and shells signal a whole group, and workers that die with the driver can't save. Only
        # on Linux does the kernel still end Ray's processes when the driver is killed.
        if sys.platform == "linux":
            stack.enter_context(
                patch.object(services, "ConsolePopen", partial(services.ConsolePopen, process_group=0))
            )
        yield


def dismiss_data_helpers() -> None:
    """Ray Data leaves two actors behind, which poll for ever. Its next execution makes them again."""
    for name, namespace in _DATA_HELPERS.items():
        with suppress(ValueError):  # there is none
            ray.kill(ray.get_actor(name, namespace))


@contextmanager
def without_alarms() -> Iterator[None]:
    """An elastic run asks for more than there is on purpose, and reports its lost workers itself."""
    worker = ray._private.worker
    show = worker.print_to_stdstream

    def show_unless_known(data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if data.get("pid") != "raylet" or not _LOSS_NOTICE.search(" ".join(data.get("lines", ()))):
            show(data, *args, **kwargs)

    with (
        patch.object(ray._private.ray_constants, "AUTOSCALER_EVENTS", False),
        patch.object(worker, "print_to_stdstream", show_unless_known),
    ):
        yield


def isolated_copy(dataset: Any) -> Any:
    """A data set shares its context with its parent and siblings, unless it is copied this way."""
    return type(dataset).copy(dataset, _deep_copy=True)


def execute(dataset: Any) -> tuple[Iterator[Any], Callable[[float], None]]:
    """`iter_internal_ref_bundles`, and a way to stop it that needn't wait for the first bundle."""
    if (materialized := dataset._cache.get_bundle(dataset._logical_plan.dag)) is not None:
        return iter([materialized]), lambda _: None
    executor = dataset._create_executor()

    def stop(patience: float) -> None:
        executor.shutdown(force=True)
        executor.join(patience)  # `shutdown` gives its thread only 2 s

    return dataset._build_bundle_iterator(executor), stop


def number_of_this_block() -> int:
    """Inside `map_batches`: how many blocks came before the one at hand."""
    from ray.data._internal.execution.interfaces import TaskContext

    context = TaskContext.get_current()
    assert context, "no Ray Data task is running"
    return context.task_idx
