"""Shows a test the batches that a task is given."""

from typing import ClassVar

from support.tasks import Mlp


class Recording(Mlp):
    """It keeps the batches that it is given in this process."""

    seen: ClassVar[list] = []

    def compute_loss(self, batch):
        self.seen.append(batch)
        return self.net[0].bias.sum()


def batches_of(fit, train, valid=None, **settings):
    """One step's micro-batches, and then those of the validation."""
    Recording.seen.clear()
    fit(Recording, train, valid, **{"micro_batch_size": 12, "steps": 1, **settings})
    return list(Recording.seen)
