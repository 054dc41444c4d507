"""`rt.fit` on many workers and few cores. The model is real, and sleep stands in for the rest of a device's step."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import workload
from torch import nn

import raytrainer as rt


class OnSleepingDevice(rt.Task):
    """A step's passes take `seconds`, from the end of the first layer's forward to the start of its backward.

    So the first layer's weights must have arrived before that time runs, and its gradient leaves only afterwards.
    """

    def __init__(self, inputs: int, width: int, folder: str, seconds: float) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, workload.CLASSES)
        self.folder, self.seconds = folder, seconds

    def configure_optimizers(self, total_steps: int) -> Any:
        self.joined = time.time()  # It is called once in each group.
        return torch.optim.AdamW(self.parameters(), workload.LEARNING_RATE)

    def compute_loss(self, batch: Any) -> torch.Tensor:
        hidden = self.first(batch["x"])
        end = workload.note_start(self.folder, int(batch["step"][0]), self.joined) + self.seconds
        hidden.register_hook(lambda _: time.sleep(max(0, end - time.time())))
        return F.cross_entropy(self.last(hidden.relu()), batch["y"])


def main(work: str, file: str, folder: str, workers: int, rows: int, **task: Any) -> None:
    """Each worker has one micro-batch of `rows`. The run goes on with one worker fewer."""
    torch.set_num_threads(1)
    rt.fit(
        partial(OnSleepingDevice, folder=folder, **task),
        file,
        plan=rt.Plan(batch_size=rows * workers, micro_batch_size=rows, epochs=1, shuffle=False),
        cluster=rt.Cluster(workers=(workers - 1, workers), device="cpu"),
        run=rt.Run(storage=folder, tracking_uri=f"sqlite:///{Path(folder).parent}/mlflow.db"),
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
