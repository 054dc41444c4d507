"""The other forms in which a cluster or a checkpoint may be given: Ray Train's, and MLflow's."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from raytrainer._checkpoint.format import Checkpoint
from raytrainer._driver.origin import naming_the_remedy, open_checkpoint
from raytrainer._errors import CheckpointError, ConfigError
from raytrainer._settings import Cluster, Run
from raytrainer._storage import Location
from raytrainer._tracking.destination import Destination
from raytrainer._tracking.mlflow_run import download

_UNSUPPORTED = ("use_tpu", "topology", "label_selector", "bundle_label_selector", "trainer_resources")


def as_cluster(cluster: Any) -> Cluster:
    if isinstance(cluster, Cluster):
        return cluster
    if not _is_rays(cluster, "ScalingConfig"):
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
        resources[f"accelerator_type:{cluster.accelerator_type}"] = 0.001  # as Ray itself asks for one
    return Cluster(
        workers=cluster.num_workers, device="cuda" if cluster.use_gpu else "cpu", resources=resources
    )


@contextmanager
def opened(checkpoint: Any) -> Iterator[Checkpoint]:
    """From a path or URI, an MLflow `runs:/` URI, or a `ray.train.Checkpoint`."""
    with ExitStack() as stack, naming_the_remedy():
        if _is_rays(checkpoint, "Checkpoint"):
            folder = Location(checkpoint.filesystem, checkpoint.path, checkpoint.path)
        elif isinstance(checkpoint, Location):
            folder = checkpoint
        elif not isinstance(checkpoint, str | os.PathLike):
            raise CheckpointError(
                f"checkpoint is {checkpoint!r}. Pass Result.checkpoint, or Result.best_checkpoint where the "
                "run had validation data."
            )
        elif str(checkpoint).startswith("runs:/"):
            if str(checkpoint).rstrip("/").endswith("/model"):
                raise CheckpointError(
                    f"{checkpoint} is an MLflow model. Open it with mlflow.pyfunc.load_model, or pass "
                    "runs:/<run id>/checkpoints/<name>."
                )
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder = Location.parse(download(str(checkpoint), Destination.of(Run()), scratch))
        else:
            folder = Location.parse(checkpoint)
        yield open_checkpoint(folder)


def _is_rays(value: Any, name: str) -> bool:
    """By name: Ray Train has two generations of each class, and importing either takes seconds."""
    return any(kind.__name__ == name and kind.__module__.startswith("ray.") for kind in type(value).__mro__)
