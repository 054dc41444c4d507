import importlib


class OnSimulatedGpu:
    """A `make_task` that loads the simulated GPU into each worker that unpickles it, and not into the driver."""

    def __init__(self, make_task):
        self.make_task = make_task

    def __setstate__(self, state):
        importlib.import_module("simulated_gpu")
        vars(self).update(state)

    def __call__(self):
        return self.make_task()
