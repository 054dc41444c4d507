"""`ours.py`, with workers that also note each wait for a checkpoint's copy of the optimizer state."""

import json
import sys
import time
from typing import Any

import ours

from raytrainer._engine.deferred_copy import DeferredCopy


class NotingWaits(ours.Noted):
    def __init__(self, work: str, folder: str) -> None:
        super().__init__(work, folder)
        finish = DeferredCopy.finish

        def timed_finish(copy: Any) -> None:
            began = time.time()
            finish(copy)
            seconds = time.time() - began
            with open(f"{folder}/waits", "a") as log:
                log.write(f"{began} {seconds}\n")

        DeferredCopy.finish = timed_finish


if __name__ == "__main__":
    ours.Noted = NotingWaits
    ours.main(**json.loads(sys.argv[1]))
