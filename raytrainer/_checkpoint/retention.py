"""Which checkpoints stay: the last few, and the best."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Kept:
    """Checkpoint names, oldest first."""

    recent: tuple[str, ...] = ()
    best: str | None = None

    @property
    def latest(self) -> str | None:
        return self.recent[-1] if self.recent else None

    @property
    def names(self) -> list[str]:
        return [self.best, *self.recent] if self.best and self.best not in self.recent else list(self.recent)

    def add(self, name: str, *, keep_last: int, best: bool, replaces_latest: bool) -> "Kept":
        """`replaces_latest`: the new checkpoint is of the same step, so it takes the other's place."""
        recent = self.recent[:-1] if replaces_latest else self.recent
        best = best or (replaces_latest and self.best is not None and self.best == self.latest)
        return Kept((*recent, name)[-keep_last:], name if best else self.best)

    def among(self, names: Collection[str]) -> "Kept":
        return Kept(
            tuple(name for name in self.recent if name in names), self.best if self.best in names else None
        )
