"""Each worker's memory for weights, gradients and optimizer state, as a function of the worker count."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from raytrainer._engine.memory.layout import Layout, Shares
from raytrainer._engine.memory.state_sizes import has_known_state
from raytrainer._engine.memory.tensor_sizes import Place, tensor_sizes
from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.optim.offload.placement import MAX_PIECE_BYTES, MIN_PIECES
from raytrainer._engine.strategies.master_choice import names_with_masters
from raytrainer._engine.task import Task

_PLACES: tuple[Place, ...] = ("device", "host")
_UNITS_AT_ONCE = _PIECES_AT_ONCE = 2


@dataclass(frozen=True)
class Needs:
    """The bytes that one worker needs in one kind of memory."""

    weights: int
    """Those that it holds between steps, with the buffers and its master weights."""
    gathered: int
    """The sharded weights that it holds whole during a pass."""
    gradients: int
    state: int

    @property
    def total(self) -> int:
        return self.weights + self.gathered + self.gradients + self.state


@dataclass(frozen=True)
class WorkerNeeds:
    """What one worker needs, without activations, communication buffers and copies for snapshots or saves."""

    device: Needs
    host: Needs
    unknown: tuple[str, ...]
    """The classes of the optimizers whose state is left out, since its size isn't known."""


class MemoryEstimate:
    """It reads a task and its fresh optimizers, and changes neither. They may be on the meta device."""

    def __init__(
        self,
        task: Task,
        optimizers: Mapping[str, NamedOptimizer],
        device: torch.device,
        *,
        optimize: str,
        bitwise: bool = False,
        offload: bool = False,
        master_weights: bool = False,
    ) -> None:
        self._layout = Layout(task, optimizers, optimize, bitwise=bitwise)
        rounded = names_with_masters(task, optimizers.values()) if master_weights else set()
        tensors = tensor_sizes(task, optimizers, device, rounded)
        self._offload, self._names = offload, [each.name for each in tensors]
        self.trainable = {each.name for each in tensors if each.trainable}
        kinds = [named.optimizer for named in optimizers.values()]
        self._unknown = tuple(sorted({type(each).__name__ for each in kinds if not has_known_state(each)}))
        # These arrays have an entry for each tensor.
        self._weight = np.array([each.weight for each in tensors], float)
        self._gradient = np.array([each.gradient for each in tensors], float)
        self._master = np.array([each.master for each in tensors], float)
        self._summed = np.maximum(self._gradient, self._master)  # An owner's gradient has its master's type.
        self._state = np.array([each.state for each in tensors], float)
        self._in = {place: self._mask(t.name for t in tensors if t.place == place) for place in _PLACES}
        self._units = [self._mask(names) for names in self._layout.units]
        self._sharded = self._mask(name for names in self._layout.units for name in names)
        self._exact = self._sharded | self._mask(each.name for each in tensors if each.is_exact)
        self._held_by = [self._mask(t.name for t in tensors if t.optimizer == name) for name in optimizers]

    def most_loaded(self, workers: int) -> WorkerNeeds:
        return max(self.by_rank(workers), key=lambda needs: (needs.device.total, needs.host.total))

    def by_rank(self, workers: int, trainable: Collection[str] | None = None) -> list[WorkerNeeds]:
        """What each worker is expected to need. `trainable` defaults to what required a gradient at first."""
        shares = self._layout.shares(self._names, workers)
        trained = self._mask(self.trainable if trainable is None else trainable)
        device, host = (self._expected(shares, place, trained) for place in _PLACES)
        return [WorkerNeeds(*pair, self._unknown) for pair in zip(device, host, strict=True)]

    def lower_bounds(self, workers: int, updated: Collection[str]) -> list[dict[Place, int]]:
        """For each rank, the bytes that it must hold at once if the `updated` parameters get gradients."""
        shares, trained = self._layout.shares(self._names, workers), self._mask(updated)
        bounds = {place: self._lower_bound(shares, place, trained) for place in _PLACES}
        return [{place: round(bounds[place][rank]) for place in _PLACES} for rank in range(workers)]

    def _expected(self, shares: Shares, place: Place, trained: np.ndarray) -> list[Needs]:
        weight, gradient = self._weight * self._in[place], self._gradient * self._in[place] * trained
        gathered, in_flight = (self._by_unit(each, shares) for each in (weight, gradient))
        state = self._resting_state(shares, place, trained)
        if self._offload and place == "device":
            state = self._uploaded_state(shares, trained)
        whole, summed = gradient * ~self._sharded, self._summed * self._in[place] * trained
        columns = (
            weight @ shares.stored + (self._master * self._in[place]) @ shares.owned,
            gathered[:1].sum(0) + _largest(gathered[1:], _UNITS_AT_ONCE),
            whole.sum() + (summed - whole) @ shares.owned + _largest(in_flight, _UNITS_AT_ONCE),
            state,
        )
        return [Needs(*map(round, values)) for values in zip(*columns, strict=True)]

    def _lower_bound(self, shares: Shares, place: Place, trained: np.ndarray) -> np.ndarray:
        """A worker holds less than expected if it sends gradients off early, or steps its optimizers in turn."""
        weight, gradient = self._weight * self._in[place], self._summed * self._in[place] * trained
        gathered = self._by_unit(weight, shares)
        in_a_pass = gathered[:1].sum(0) + _largest(gathered[1:], 1)
        in_an_update = [(gradient * held) @ shares.owned for held in self._held_by]
        resting = (weight * self._exact) @ shares.stored + self._resting_state(shares, place, trained)
        resting += (self._master * self._in[place]) @ shares.owned
        return resting + np.max([in_a_pass, *in_an_update], axis=0)

    def _resting_state(self, shares: Shares, place: Place, trained: np.ndarray) -> np.ndarray:
        here = self._in[place]
        if self._offload:
            here = (self._in["device"] | here) & (place == "host")
        return (self._state * trained * here) @ shares.owned

    def _uploaded_state(self, shares: Shares, trained: np.ndarray) -> np.ndarray:
        """A piece is a run of whole shards, so it is at least as large as one of them."""
        here = self._in["device"] * trained
        states = (self._state * here)[:, None] * shares.owned
        weights = (np.maximum(self._weight, self._master) * here) @ shares.owned
        piece = states.sum(0) * np.minimum(1 / MIN_PIECES, MAX_PIECE_BYTES / np.maximum(weights, 1))
        return np.minimum(states.sum(0), _largest(np.maximum(states, piece), _PIECES_AT_ONCE))

    def _by_unit(self, sizes: np.ndarray, shares: Shares) -> np.ndarray:
        """The bytes that gathering each unit adds on each rank."""
        rows = [sizes[unit] @ shares.gathered[unit] for unit in self._units]
        return np.reshape(rows, (len(rows), shares.gathered.shape[1]))

    def _mask(self, names: Iterable[str]) -> np.ndarray:
        chosen = set(names)
        return np.array([name in chosen for name in self._names], bool)


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The sum of each column's largest values."""
    return np.sort(values, axis=0)[-count:].sum(0)
