"""Moves one optimizer's state between pinned host memory and a GPU."""

import weakref
from collections.abc import Callable, Iterable, MutableMapping
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer._core.device_errors import sticky_error
from raytrainer._core.errors import TaskError
from raytrainer._core.nested import leaves, map_leaves
from raytrainer._engine.introspection import is_dense

_never_freed: list[Any] = []


class EarlyCopy(torch.Tensor):
    """A host copy of state that an optimizer's constructor made on the GPU. Its slices and clones keep the class."""


class HostState:
    """Uploads run on a side stream. Downloads follow the update on the computing stream, beside the next upload.

    After a device-side assert, torch aborts the process if it has to free pinned memory that a stream has used. So
    such memory is freed only right after the GPU has answered, and no tensor gets a `record_stream`.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device, self._stream = optimizer, device, _side_stream(device)
        self._copies: dict[int, list[torch.Tensor]] = {}
        """For the id of each parameter, the host tensors that belong on the GPU while its state is in use."""
        self._unused: list[torch.Tensor] = []
        self._aliases = AliasCheck()
        self._arrived: torch.Event | None = None
        weakref.finalize(optimizer, _free_if_safe, device, self._copies, self._unused).atexit = False

    def start_upload(self, parameters: Iterable[torch.Tensor]) -> None:
        """Put device tensors into the state. Nothing may use them before `finish_upload`."""
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

        def allocate(host: torch.Tensor) -> torch.Tensor:
            if not _can_pin(host):
                return host.to(self._device)
            pairs.append((host, torch.empty_like(host, device=self._device)))
            return pairs[-1][1]

        tables = state_tables(self._optimizer)
        for parameter in parameters:
            copies = self._copies.get(id(parameter), [])
            replace_state(tables, parameter, partial(_is_among, copies), allocate)
        # Earlier kernels may still be using that memory, and an earlier download may still be filling the host's.
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with self._stream:
            for host, uploaded in pairs:
                uploaded.copy_(host, non_blocking=True)
        self._arrived = self._stream.record_event()

    def finish_upload(self) -> None:
        arrived, self._arrived = self._arrived, None
        if arrived is not None:
            torch.accelerator.current_stream(self._device).wait_event(arrived)

    def download(self, parameters: Iterable[torch.Tensor]) -> None:
        """Put host tensors into the state, which frees the device's. The host may read them after `wait`."""
        tables = state_tables(self._optimizer)
        for parameter in parameters:
            copies = self._copies.setdefault(id(parameter), [])
            resting = leaves([table.get(parameter) for table in tables])
            spare = [each for each in copies if not _is_among(resting, each)]
            self._unused += spare
            copies[:] = [each for each in copies if _is_among(resting, each)]
            replace_state(tables, parameter, self.must_move, partial(self._to_host, parameter, spare))

    def wait(self) -> None:
        torch.accelerator.current_stream(self._device).synchronize()
        self._unused.clear()

    def must_move(self, value: Any) -> bool:
        return isinstance(value, EarlyCopy) or (is_offloadable(value) and value.device == self._device)

    def _to_host(
        self, parameter: torch.Tensor, spare: list[torch.Tensor], tensor: torch.Tensor
    ) -> torch.Tensor:
        self._aliases.note(self._optimizer, parameter, tensor)
        tensor = (tensor.as_subclass(torch.Tensor) if isinstance(tensor, EarlyCopy) else tensor).detach()
        if not _can_pin(tensor):
            self._copies[id(parameter)].append(host := tensor.cpu())
            return host
        fitting = next((at for at, each in enumerate(spare) if _has_layout_of(tensor, each)), None)
        # `empty_like` keeps a format such as channels_last.
        host = (
            torch.empty_like(tensor, device="cpu", pin_memory=True) if fitting is None else spare.pop(fitting)
        )
        self._copies[id(parameter)].append(host)
        return host.copy_(tensor, non_blocking=True)


class AliasCheck:
    """Refuses state that shares its memory, since separate copies would no longer change together."""

    def __init__(self) -> None:
        self._moved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def note(self, optimizer: Optimizer, parameter: torch.Tensor, tensor: torch.Tensor) -> None:
        if not _can_pin(tensor) or not tensor.numel():
            return
        storage = tensor.untyped_storage()
        # Asking a fully sharded parameter for its storage would gather it.
        is_weight = type(parameter) is nn.Parameter and storage is parameter.untyped_storage()
        if is_weight or storage in self._moved:
            raise TaskError(
                f"A tensor in the state of {type(optimizer).__name__} shares its memory with a weight or with "
                "other state, so it can't be offloaded. Store a clone() of it, or turn offload_optimizer off."
            )
        self._moved.add(storage)


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer, and those that it wraps."""
    found = [optimizer]
    for each in found:
        attributes = [value for name, value in vars(each).items() if name not in ("state", "param_groups")]
        for value in attributes:
            items = (
                value.values()
                if isinstance(value, dict)
                else value
                if isinstance(value, list | tuple)
                else [value]
            )
            found += [item for item in items if isinstance(item, Optimizer) and item not in found]
    return found


def state_tables(optimizer: Optimizer) -> list[MutableMapping[Any, Any]]:
    """The `state` of an optimizer and of those that it wraps, each once."""
    tables = [getattr(each, "state", None) for each in optimizers_in(optimizer)]
    return list({id(table): table for table in tables if table is not None}.values())


def is_offloadable(value: Any) -> bool:
    """A single number, such as a step count, stays where it is. Copying it would cost more than it saves."""
    return isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter) and value.ndim > 0


def replace_state(
    tables: Iterable[MutableMapping[Any, Any]],
    parameter: torch.Tensor,
    chosen: Callable[[Any], bool],
    convert: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """Convert the chosen tensors in a parameter's state, however they are nested."""
    for table in tables:
        fields = table.get(parameter, {})
        for name, value in list(fields.items()):
            if any(map(chosen, leaves(value))):
                fields[name] = map_leaves(lambda leaf: convert(leaf) if chosen(leaf) else leaf, value)


def _is_among(values: Iterable[Any], value: Any) -> bool:
    return any(each is value for each in values)


def _can_pin(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and type(tensor) is torch.Tensor


def _has_layout_of(tensor: torch.Tensor, host: torch.Tensor) -> bool:
    return _can_pin(host) and (host.shape, host.stride(), host.dtype) == (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
    )


def _free_if_safe(device: torch.device, *pinned: Any) -> None:
    if sticky_error(device):
        _never_freed.append(pinned)


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)
