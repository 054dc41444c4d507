"""Every use of a Ray API that has no public twin. Each has a test, so an upgrade of Ray shows here first.

Users can't choose their cluster's Ray. So where a call is missing, only the feature that needs it goes.
"""

import logging
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

import ray

log = logging.getLogger(__name__)

_LOSS_NOTICE = re.compile("A worker died or was killed|has been marked dead|Task _ReaderActor.read failed")
_DATA_HELPERS = {
    "datasets_stats_actor": "_dataset_stats_actor",
    "AutoscalingCoordinator": "AutoscalingCoordinator",
}
_TUNES_LONGEST_WAIT_SECONDS = 600


def draining_nodes() -> set[str]:
    """The nodes that have been given notice, as by SIGTERM or a preemption."""
    with _unless_missing("a node's notice goes unseen, and its workers count as lost when it ends"):
        return set(_private("state").state.get_draining_nodes())
    return set()


def has_managed_nodes() -> bool:
    """Whether KubeRay or Ray's launcher made a node, so that more may come. Ray doesn't tell of what kinds."""
    with _unless_missing("device='auto' can't know that GPU nodes may yet come. Set Cluster.device"):
        nodes = _private("worker").global_worker.gcs_client.get_all_node_info()
        return any(node.instance_id for node in nodes.values())
    return False


def held_by_this_process() -> dict[str, float]:
    """What Ray has set aside for the task or actor that is running. A driver has nothing."""
    context = ray.get_runtime_context()
    with _unless_missing("workers can't share the CPUs that a Tune trial holds"):
        return dict(context.get_assigned_resources()) if context.worker.mode == ray.WORKER_MODE else {}
    return {}


@contextmanager
def starting_privately() -> Iterator[None]:
    """A Ray that starts inside listens on loopback only, calls nobody, and has process groups of its own."""
    with ExitStack() as stack:
        # Ray reads this switch from the environment at import, which has often happened already.
        with _unless_missing("the local Ray may listen on every network interface"):
            _replace(stack, _private("ray_constants"), "ENABLE_RAY_CLUSTER", False)
        # With the dashboard off, its process would still start, and ask the cloud's metadata addresses where it is.
        with _unless_missing("the local Ray may call the cloud's metadata addresses"):
            _replace(stack, _private("services"), "start_api_server", lambda *_, **__: ("", None))
        # `timeout` and shells signal a whole group, and workers that die with the driver can't save. Only
        # on Linux does the kernel still end Ray's processes when the driver is killed.
        if sys.platform == "linux":
            with _unless_missing("a signal to the whole process group ends the workers before they can save"):
                services = _private("services")
                _replace(stack, services, "ConsolePopen", partial(services.ConsolePopen, process_group=0))
        yield


def dismiss_data_helpers() -> None:
    """Ray Data leaves two actors behind, which poll for ever. Its next execution makes them again."""
    for name, namespace in _DATA_HELPERS.items():
        with suppress(ValueError):  # there is none
            ray.kill(ray.get_actor(name, namespace))


@contextmanager
def without_alarms() -> Iterator[None]:
    """An elastic run asks for more than there is on purpose, and reports its lost workers itself."""

    def show_unless_known(show: Callable[..., None], data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if data.get("pid") != "raylet" or not _LOSS_NOTICE.search(" ".join(data.get("lines", ()))):
            show(data, *args, **kwargs)

    with ExitStack() as stack:
        with _unless_missing("Ray also prints its own alarms about pending and lost workers"):
            worker = _private("worker")
            _replace(
                stack, worker, "print_to_stdstream", partial(show_unless_known, worker.print_to_stdstream)
            )
            _replace(stack, _private("ray_constants"), "AUTOSCALER_EVENTS", False)
        yield


@contextmanager
def reading_output(read: Callable[[str, str, list[str]], None]) -> Iterator[None]:
    """`read` gets the address, the process id and the lines of whatever Ray forwards from a worker."""

    def handle(data: dict[str, Any]) -> None:
        read(str(data.get("ip")), str(data.get("pid")), data.get("lines", []))

    with ExitStack() as stack:
        with _unless_missing("an error can't say how a lost worker's process ended"):
            dispatcher, name = _private("ray_logging").global_worker_stdstream_dispatcher, uuid.uuid4().hex
            stack.callback(dispatcher.remove_handler, name)
            dispatcher.add_handler(name, handle)
        yield


@contextmanager
def keeping_tune_waiting() -> Iterator[bool]:
    """Yields whether this is a Tune trial. Tune would kill one that it stops at once, before the run has saved."""
    with ExitStack() as stack:
        session = None
        with _unless_missing("a trial that Tune stops loses what it has not yet saved"):
            if session := import_module("ray.train._internal.session").get_session():
                finish = session.finish
                _replace(stack, session, "finish", lambda timeout=None: finish(_TUNES_LONGEST_WAIT_SECONDS))
        yield session is not None


def isolated_copy(dataset: Any) -> Any:
    """A data set shares its context with its parent and siblings, unless it is copied this way."""
    with _unless_missing(
        "the data set that you passed will keep its rows' order and run quietly from now on"
    ):
        return type(dataset).copy(dataset, _deep_copy=True)
    return dataset


def execute(dataset: Any) -> tuple[Iterator[Any], Callable[[float], None]]:
    """`iter_internal_ref_bundles`, and a way to stop it that needn't wait for the first bundle."""
    parts = None
    with _unless_missing("a data pipeline that is no longer needed runs on until it is collected"):
        if (materialized := dataset._cache.get_bundle(dataset._logical_plan.dag)) is not None:
            return iter([materialized]), lambda _: None
        parts = dataset._build_bundle_iterator, dataset._create_executor()
    if parts is None:
        return iter(dataset.iter_internal_ref_bundles()), lambda _: None
    build, executor = parts

    def stop(patience: float) -> None:
        executor.shutdown(force=True)
        executor.join(patience)  # `shutdown` gives its thread only 2 s

    return build(executor), stop


def number_of_this_block() -> int:
    """Inside `map_batches`: how many blocks came before the one at hand."""
    with _unless_missing("predict_step draws the same random numbers for every block of rows"):
        return import_module("ray.data._internal.execution.interfaces").TaskContext.get_current().task_idx
    return 0


def _private(module: str) -> Any:
    return import_module(f"ray._private.{module}")


def _replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def _unless_missing(consequence: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, TypeError):
        _warn(consequence)


@cache  # once in each process
def _warn(consequence: str) -> None:
    log.warning("Ray %s lacks a private call that raytrainer uses, so %s.", ray.__version__, consequence)
