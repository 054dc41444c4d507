"""`Plan.master_weights`: the float32 values of the parameters that workers hold and exchange in bfloat16."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from raytrainer._comm.group import Group
from raytrainer._comm.publishing import publish
from raytrainer._core.errors import TaskError
from raytrainer._core.state import Alias, State, add_rows
from raytrainer._engine.names import parameters_of, weights_of
from raytrainer._engine.strategies.embedding_gradients import sum_embedding_gradients_in_float32
from raytrainer._engine.strategies.owners import Shard

MIXED_TYPES_ADVICE = (
    "With master_weights, the trained matrices are bfloat16. Where autocast doesn't cover an operation, convert "
    "the weight with .float(). In run_step, use the weights inside `with step.full_parameters():`."
)


class MasterWeights:
    """Each of the `shards` has a float32 master at its owner, and its parameter holds that master, rounded.

    `apart` has the shards that are stored outside their parameters, with the rounded values of those owned here.
    The other parameters keep their type until their first values are loaded. Without shards, nothing happens.
    """

    def __init__(
        self,
        task: nn.Module,
        group: Group,
        shards: Sequence[Shard],
        apart: Mapping[Shard, torch.Tensor | None],
    ) -> None:
        self._group, self._shards = group, shards
        parameters = parameters_of(task)
        self.parameters = {shard.name: parameters[shard.name] for shard in shards}
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        entries = weights_of(task, keep_vars=True) if shards else {}
        self.entries = {entry: names[id(value)] for entry, value in entries.items() if id(value) in names}
        """The parameter behind each of the state dict's entries that has a master. A tied one has several."""
        self._slices = {shard: own for shard, own in apart.items() if own is not None and shard.rows}
        self._built_as = {s.name: parameters[s.name].dtype for s in shards if s not in apart}
        self._set_aside: dict[str, torch.Tensor] = {}
        self.values = {
            shard: self._rounded(shard).to(torch.float32, copy=True)
            for shard in shards
            if shard.owner == group.rank
        }
        """The master of each shard that is owned here."""
        self._hooks = sum_embedding_gradients_in_float32(task, self.parameters.values())

    def close(self) -> None:
        """Give the parameters the type that they were built with."""
        self._hooks.close()
        self.values.clear()
        self._slices.clear()
        self._set_aside.clear()
        for name, dtype in self._built_as.items():
            parameter = self.parameters[name]
            parameter.grad, parameter.data = None, parameter.detach().to(dtype)

    # Updating

    def widen_gradients(self, gradients: dict[Shard, torch.Tensor]) -> None:
        """Replace the masters' gradients by float32 ones, one at a time."""
        for shard in gradients.keys() & self.values.keys():
            gradients[shard] = gradients[shard].float()

    @contextmanager
    def in_place_of(self, targets: Mapping[Shard, nn.Parameter]) -> Iterator[None]:
        """Inside, the tensors that an optimizer knows hold their masters. The result is rounded at the end."""
        rounded = {shard: self._rounded(shard) for shard in targets if shard in self.values}
        self.keep_writes(rounded)
        for shard in rounded:
            targets[shard].data = self.values[shard]
        yield
        for shard, values in rounded.items():
            target, master = targets[shard], self.values[shard]
            if target.data_ptr() != master.data_ptr():  # The optimizer has assigned to `.data`.
                master.copy_(target.detach())
            values.copy_(master)
            target.data = values if shard.rows is None else master

    def keep_writes(self, shards: Iterable[Shard] | None = None) -> None:
        """Take over the elements that the task has changed in bfloat16. The others keep their low bits.

        It compares the values, since nothing else shows a write through `.data`.
        """
        for shard in self.values if shards is None else shards:
            # Only plain parameters have masters, so one of another class is still arriving.
            is_arriving = shard not in self._slices and type(self.parameters[shard.name]) is not nn.Parameter
            if is_arriving:  # Nothing has written to it, and a look would wait for it.
                continue
            master, values = self.values[shard], self._rounded(shard)
            expected = master.to(values.dtype)
            # On a GPU, asking whether they are equal would wait for the device.
            if not (master.is_cpu and _have_same_bits(values, expected)):
                torch.where(values == expected, master, values, out=master)

    # Saving and loading

    def capture(self) -> State:
        """This worker's masters, under the names of their weights."""
        self.keep_writes()
        state: State = {}
        first_entries: dict[str, str] = {}
        for entry, name in self.entries.items():
            if first_entries.setdefault(name, entry) != entry and self._group.rank == 0:
                state["model", entry] = Alias(("model", first_entries[name]))
        for shard, master in self.values.items():
            key, shape = ("model", first_entries[shard.name]), self.parameters[shard.name].shape
            if shape:
                add_rows(state, key, master, shard.first_row, shape[0])
            else:
                state[key] = master
        return state

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Inside, write float32 values to the parameters, or to the masters of the shards that are stored apart."""
        wholes = {name: self.parameters[name].detach().float() for name in self._built_as}
        self._copy_masters_to(wholes)
        self._point_at(wholes)
        del wholes  # Each is freed as soon as it has been rounded.
        yield
        self._narrow(self._built_as)
        for shard, master in self.values.items():
            if shard.name not in self._built_as:
                self._rounded(shard).copy_(master)

    # Whole float32 weights, for the task's own code

    def widen(self, wholes: dict[str, torch.Tensor]) -> None:
        """Put all owners' masters into the parameters. All workers call this together, with whole weights.

        It reuses the memory in `wholes`, and adds to it what is missing.
        """
        self.keep_writes()
        for name, parameter in self.parameters.items():
            if name not in wholes:
                wholes[name] = torch.empty_like(parameter.detach(), dtype=torch.float32)
        self._copy_masters_to(wholes)
        parts = [shard.of(wholes[shard.name]) for shard in self._shards]
        publish(self._group, parts, [shard.owner for shard in self._shards])
        self._point_at(wholes)

    def narrow(self) -> None:
        """Undo `widen`, and keep what was written since."""
        self._narrow(self.parameters)

    def _narrow(self, names: Collection[str]) -> None:
        for name in names:
            if name in self._set_aside and self._set_aside[name].shape != self.parameters[name].shape:
                raise TaskError(f"{name} changed its shape during the run. Write into it with copy_.")
        for shard, master in self.values.items():
            if shard.name in names:
                master.copy_(shard.of(self.parameters[shard.name].detach()))
        for name in names:
            parameter, rounded = self.parameters[name], self._set_aside.pop(name, None)
            whole = parameter.detach()
            parameter.data = whole.bfloat16() if rounded is None else rounded.copy_(whole)

    def _copy_masters_to(self, wholes: Mapping[str, torch.Tensor]) -> None:
        for shard, master in self.values.items():
            if shard.name in wholes:
                shard.of(wholes[shard.name]).copy_(master)

    def _point_at(self, wholes: Mapping[str, torch.Tensor]) -> None:
        """The bfloat16 memory is kept, so that views of it stay current."""
        for name, whole in wholes.items():
            if (parameter := self.parameters[name]).dtype == torch.bfloat16:
                self._set_aside[name] = parameter.detach()
            parameter.data = whole

    def _rounded(self, shard: Shard) -> torch.Tensor:
        if shard in self._slices:
            return self._slices[shard]
        return shard.of(self.parameters[shard.name].detach())


def _have_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """torch compares one element at a time, so wide integers are several times faster than bfloat16."""
    flats = [each.reshape(-1).contiguous() for each in (one, other)]
    is_aligned = all(each.nbytes % 8 == each.storage_offset() * each.itemsize % 8 == 0 for each in flats)
    return torch.equal(*(each.view(torch.int64 if is_aligned else torch.int16) for each in flats))
