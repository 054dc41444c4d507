"""`rt.fit` on many workers and few cores. The model is real, and sleep stands in for the rest of a device's step."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import workload

import raytrainer as rt


class OnSleepingDevice(rt.Task):
    """The passes of a step take `seconds`, from the end of the first layer's forward to the start of its backward.

    So the first layer's weights must have arrived before the time runs, and its gradient leaves only afterwards.
    """

    def __init__(self, work: str, folder: str, seconds: float) -> None:
        super().__init__()
        self.net, self.folder, self.seconds = workload.WORKS[work].model(), folder, seconds

    def configure_optimizers(self, total_steps: int) -> Any:
        return torch.optim.AdamW(self.parameters(), workload.LEARNING_RATE)

    def run_step(self, step: Any) -> None:
        began, ends = time.time(), list[float]()
        first, *rest = self.net

        def model(inputs: torch.Tensor) -> torch.Tensor:
            hidden = first(inputs)
            ends.append(time.monotonic() + self.seconds)
            hidden.register_hook(lambda _: time.sleep(max(0, ends[0] - time.monotonic())))
            for layer in rest:
                hidden = layer(hidden)
            return hidden

        update = step.minimize(partial(workload.loss_of, model))
        workload.note_step(self.folder, step.index + 1, update.loss, began)


def main(work: str, file: str, folder: str, workers: int, rows: int, seconds: float, **cluster: Any) -> None:
    """Each worker has one micro-batch of `rows`. The run goes on with one worker fewer."""
    torch.set_num_threads(1)
    rt.fit(
        partial(OnSleepingDevice, work, folder, seconds),
        file,
        plan=rt.Plan(batch_size=rows * workers, micro_batch_size=rows, epochs=1000, shuffle=False),
        cluster=rt.Cluster(workers=(workers - 1, workers), device="cpu", **cluster),
        run=rt.Run(storage=folder, tracking_uri=f"sqlite:///{Path(folder).parent}/mlflow.db"),
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
