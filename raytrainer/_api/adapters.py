"""Converts Ray Train's and MLflow's ways to name a cluster or a checkpoint into ours."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from raytrainer._checkpoint.format import Checkpoint
from raytrainer._checkpoint.names import newest_first
from raytrainer._checkpoint.store import RunStore
from raytrainer._core.errors import CheckpointError, ConfigError
from raytrainer._core.settings import Cluster, Run
from raytrainer._core.storage import Location
from raytrainer._driver.resume_source import naming_the_remedy, open_checkpoint
from raytrainer._tracking.mlflow.destination import Destination
from raytrainer._tracking.mlflow.download import SCHEME, downloaded

_UNSUPPORTED = ("use_tpu", "topology", "label_selector", "bundle_label_selector", "trainer_resources")


def as_cluster(cluster: Any) -> Cluster:
    if isinstance(cluster, Cluster):
        return cluster
    if not _is_ray_class(cluster, "ScalingConfig"):
        raise ConfigError(
            f"cluster is a {type(cluster).__name__}. Pass a raytrainer.Cluster or a ray.train.ScalingConfig."
        )
    for name in _UNSUPPORTED:
        if getattr(cluster, name, None):
            raise ConfigError(
                f"ScalingConfig.{name} is set, and raytrainer has nothing like it. Leave it out."
            )
    if "STRICT" in cluster.placement_strategy:
        raise ConfigError(
            f"ScalingConfig.placement_strategy is {cluster.placement_strategy!r}, but workers that come and go are "
            "placed one by one. Leave it out, and steer them with resources_per_worker."
        )
    resources = dict(cluster.resources_per_worker or {})
    if cluster.accelerator_type:
        resources[f"accelerator_type:{cluster.accelerator_type}"] = 0.001  # Ray uses this amount too.
    return Cluster(
        workers=cluster.num_workers, device="cuda" if cluster.use_gpu else "cpu", resources=resources
    )


@contextmanager
def opened(checkpoint: Any) -> Iterator[Checkpoint]:
    """Open a checkpoint given as a path or URI, an MLflow `runs:/` URI, or a `ray.train.Checkpoint`."""
    with ExitStack() as stack, naming_the_remedy():
        if _is_ray_class(checkpoint, "Checkpoint"):
            folder = Location(checkpoint.filesystem, checkpoint.path, checkpoint.path)
        elif isinstance(checkpoint, Location):
            folder = checkpoint
        elif not isinstance(checkpoint, str | os.PathLike):
            raise CheckpointError(
                f"checkpoint is {checkpoint!r}. Pass Result.checkpoint, or Result.best_checkpoint where the "
                "run had validation data."
            )
        elif str(checkpoint).startswith(SCHEME):
            folder = stack.enter_context(downloaded(str(checkpoint), Destination.of(Run()))).checkpoint.folder
        else:
            folder = Location.parse(checkpoint)
        yield open_checkpoint(folder)


def fetch_for_workers(given: str, run: Run, store: RunStore) -> Location:
    """Return a location from which the workers can read the checkpoint `given`.

    Workers may not reach MLflow or the driver's disk, so a checkpoint there is copied to the run's storage.
    """
    if given.startswith(SCHEME):
        with downloaded(given, Destination.of(run)) as download:
            if run.resume_from and download.checkpoint.manifest["name"] == store.folder.name:
                store.restore(kept := download.kept(), newest=download.names[0])
                return store.locate(newest_first(kept)[0])
            return store.probe.stage(download.checkpoint)
    folder = Location.parse(given)
    on_a_cluster = os.environ.get("RAY_ADDRESS") or in_a_ray()
    in_storage = store.folder.is_local and folder.path.startswith(
        store.folder.path.removesuffix(store.folder.name)
    )
    return (
        store.probe.stage(open_checkpoint(folder))
        if folder.is_local and on_a_cluster and not in_storage
        else folder
    )


def in_a_ray() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _is_ray_class(value: Any, name: str) -> bool:
    """Compare classes by name, since Ray Train has two versions of each and importing either takes seconds."""
    return any(kind.__name__ == name and kind.__module__.startswith("ray.") for kind in type(value).__mro__)
