"""Training state as it passes between workers and storage: keyed by name, knowing nothing of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

Key = tuple[str | int, ...]
MODULE_VERSIONS: Key = ("trainer", "module_versions")
RESIZED_BUFFERS: Key = ("trainer", "resized_buffers")


@dataclass(frozen=True)
class Rows:
    """Some runs of rows, by their first row, of a tensor that has `total` rows."""

    total: int
    parts: dict[int, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Alias:
    """The same tensor as another key's: tied weights are stored once."""

    target: Key


State = dict[Key, Any]
Want = tuple[Key, range | None]
"""A value, or only some rows of a tensor."""


@dataclass(frozen=True)
class Changes:
    """How a run differs from the checkpoint that it goes on from, as far as the user has accepted that."""

    names: Sequence[str] = ()
    monitored: Sequence[float] = ()
    """The monitored value at each scheduled validation so far, for a new scheduler to catch up on."""
    new_yardstick: bool = False
    """Whether the monitored values from here on can't be compared with the earlier ones."""

    def affect(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.names)


class SavedState(Protocol):
    """All workers' state together, read on demand so that nobody holds more than they ask for."""

    def under(self, *prefix: str) -> list[Key]:
        """The keys that are `prefix` and one more part."""

    def shape(self, key: Key) -> tuple[int, ...] | None:
        """The whole shape, or None where the value is no plain tensor."""

    def fetch(self, wanted: Sequence[Want]) -> dict[Want, Any]:
        """Read many values at once. From a snapshot, all workers must call this together."""


def fetch_present(saved: SavedState, keys: Sequence[Key]) -> dict[Key, Any]:
    """Those of the keys that it has. Older checkpoints lack some."""
    return fetch_whole(saved, [key for key in keys if key in saved.under(*map(str, key[:-1]))])


def fetch_whole(saved: SavedState, keys: Sequence[Key]) -> dict[Key, Any]:
    return {key: value for (key, _), value in saved.fetch([(key, None) for key in keys]).items()}
