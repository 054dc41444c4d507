"""All that a new process needs to compute what the caller's would."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
import ray.cloudpickle
import torch

from raytrainer._core.device import choose_device
from raytrainer._core.errors import ConfigError
from raytrainer._core.numerics import Numerics
from raytrainer._core.pickling import pickle_modules_by_name
from raytrainer._core.settings import Plan
from raytrainer._core.storage import Location
from raytrainer._core.task_errors import as_task_error
from raytrainer._core.working_dir import adopt_import_paths, import_paths
from raytrainer._engine.task import Task
from raytrainer._ray.placement import Placement
from raytrainer._worker.allocator import keep_freed_memory


def pickle_task(make_task: Callable[[], Task]) -> bytes:
    pickle_modules_by_name()
    try:
        return ray.cloudpickle.dumps(make_task)
    except Exception as error:
        raise ConfigError(
            f"make_task can't be sent to the workers: {error}. Open files, locks and connections inside the "
            "task's constructor instead of passing them in."
        ) from None


@dataclass(frozen=True)
class WorkerSpec:
    pickled_task: bytes
    plan: Plan
    placement: Placement
    sharded: bool = False
    probe: Location | None = None
    """For training: where to prove that the storage is shared."""
    trained: Any = None
    """For inference: a reference to the weights."""
    import_paths: list[str] = field(default_factory=import_paths)
    numerics: Numerics = field(default_factory=Numerics.current)

    def adopt(self) -> tuple[Callable[[], Task], torch.device]:
        """Set this process up."""
        adopt_import_paths(self.import_paths)
        with as_task_error(lambda: f"The worker on {ray.util.get_node_ip_address()}, importing the task,"):
            make_task = ray.cloudpickle.loads(self.pickled_task)
        keep_freed_memory()
        self.numerics.adopt()
        torch.set_num_threads(self.placement.threads)
        return make_task, choose_device(self.placement.device)
