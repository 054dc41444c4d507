"""Makes the optimizer calls that need its state on the device: whole, or one piece at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from raytrainer._core.device import is_gpu
from raytrainer._core.errors import TaskError
from raytrainer._core.nested import leaves
from raytrainer._engine.introspection import has_step_hooks
from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.optim.offload.host_state import EarlyCopy, HostState, optimizers_in, state_tables
from raytrainer._engine.optim.offload.repeated_call import RepeatedCall, leaving_unchanged

# A piece is a run of whole tensors, measured by their weights. Cutting a tensor would change how kernels round.
MAX_PIECE_BYTES = 32 << 20
MIN_PIECES = 8

Piece = Sequence[torch.Tensor]


class StatePlacement:
    """Leaves optimizer state where the optimizer puts it."""

    def step(self, named: NamedOptimizer) -> None:
        named.optimizer.step()

    def switch(self, named: NamedOptimizer, mode: str) -> None:
        """Call the optimizer's `train` or `eval`."""
        getattr(named.optimizer, mode)()

    def load(self, named: NamedOptimizer, load_without: Callable[[Set[int]], None]) -> None:
        """`load_without` must replace the optimizer's state, leaving out the parameters at the given positions."""
        load_without(frozenset())

    def copy_of(self, weight: torch.Tensor) -> torch.Tensor:
        """A copy of a weight, held where the state is."""
        return weight.detach().clone()

    def warnings(self) -> list[str]:
        return []


def place_state(
    optimizers: Collection[NamedOptimizer], owned: Collection[torch.Tensor], *, offload: bool
) -> StatePlacement:
    """`owned` has the tensors that this worker updates. No other entry of a parameter group is touched."""
    for named in optimizers if offload else ():
        named.check_offloadable()
    device = next((tensor.device for tensor in owned if is_gpu(tensor.device)), None) if offload else None
    return OffloadedState(optimizers, owned, device) if device else StatePlacement()


def copy_for(device: torch.device, state: torch.Tensor, *, offload: bool) -> torch.Tensor:
    """Copy state that was made up front to its parameter's device, or mark a host copy as belonging there."""
    if offload and is_gpu(device):
        return state.to("cpu", copy=True).as_subclass(EarlyCopy)
    return state.to(device, copy=True)


class OffloadedState(StatePlacement):
    """The device holds the state of at most two pieces: the one in use, and the next one."""

    def __init__(
        self, optimizers: Collection[NamedOptimizer], owned: Collection[torch.Tensor], device: torch.device
    ) -> None:
        self._optimizers, self._owned = list(optimizers), set(map(id, owned))
        self._piece_bytes = min(MAX_PIECE_BYTES, sum(tensor.nbytes for tensor in owned) // MIN_PIECES)
        self._checked: set[str] = set()
        self._hosts = {named.name: HostState(named.optimizer, device) for named in optimizers}
        for named in optimizers:
            self._hosts[named.name].download(self._tensors(named))
            self._hosts[named.name].wait()

    def step(self, named: NamedOptimizer) -> None:
        """An optimizer with `shard_by` skips tensors without a gradient, so each call sees one piece's gradients."""
        gradients = {tensor: tensor.grad for tensor in self._tensors(named) if tensor.grad is not None}

        def step_piece(piece: Piece) -> None:
            for tensor in piece:
                tensor.grad = gradients[tensor]
            named.optimizer.step()
            for tensor in piece:
                gradients[tensor], tensor.grad = tensor.grad, None  # type: ignore[assignment]

        for tensor in gradients:
            tensor.grad = None
        self._call_by_piece(named, list(gradients), step_piece)
        for tensor, gradient in gradients.items():  # Another optimizer may hold the same tensor.
            tensor.grad = gradient
        if gradients and named.name not in self._checked:
            self._checked.add(named.name)
            self._check_offloaded(named)

    def switch(self, named: NamedOptimizer, mode: str) -> None:
        def switch_piece(piece: Piece) -> None:
            with _showing_only(named.optimizer, piece):
                getattr(named.optimizer, mode)()

        self._call_by_piece(named, self._tensors(named), switch_piece)

    def load(self, named: NamedOptimizer, load_without: Callable[[Set[int]], None]) -> None:
        """Each piece passes through the device, since `load_state_dict` decides what belongs there."""
        host, tensors = self._hosts[named.name], self._tensors(named)
        positions = {tensor: at for at, tensor in enumerate(named.parameters) if id(tensor) in self._owned}
        loaded: list[tuple[int, torch.Tensor, Any]] = []
        for piece in self._pieces(tensors):
            load_without(set(positions.values()) - {positions[tensor] for tensor in piece})
            host.download(piece)
            host.wait()
            self._check_offloaded(named)
            for index, table in enumerate(state_tables(named.optimizer)):
                loaded += [(index, tensor, table[tensor]) for tensor in piece if tensor in table]
        tables = state_tables(named.optimizer)
        for index, tensor, fields in loaded:
            tables[index][tensor] = fields

    def copy_of(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.detach().to("cpu", copy=True)

    def warnings(self) -> list[str]:
        return [
            f"{type(named.optimizer).__name__} has step hooks. With offload_optimizer they run once for each piece "
            "of its state, so several times in a step. If they must run once, move their work into run_step."
            for named in self._optimizers
            if any(map(has_step_hooks, optimizers_in(named.optimizer)))
        ]

    def _call_by_piece(self, named: NamedOptimizer, tensors: Piece, call: Callable[[Piece], None]) -> None:
        host, pieces = self._hosts[named.name], self._pieces(tensors)
        # torch's own optimizers keep nothing outside the state of each tensor.
        repeated = None if named.is_builtin or len(pieces) == 1 else RepeatedCall(named.optimizer)
        try:
            host.start_upload(pieces[0])
            for index, piece in enumerate(pieces):
                host.finish_upload()
                if index + 1 < len(pieces):
                    host.start_upload(pieces[index + 1])
                # Every tensor lies outside one of the first two pieces, so two checks cover them all.
                checks = repeated and index < 2
                with (
                    repeated.once() if repeated else nullcontext(),
                    leaving_unchanged(named.optimizer, tensors, piece) if checks else nullcontext(),
                ):
                    call(piece)
                host.download(piece)
        finally:  # After an error, the memory of an upload that is under way must not be reused.
            host.finish_upload()
        if repeated:
            repeated.finish()
        if not named.is_builtin:  # It may have made state for tensors that have no gradient.
            host.download(self._tensors(named))
        host.wait()

    def _check_offloaded(self, named: NamedOptimizer) -> None:
        """State that only `state_dict` can reach would stay on the device, and a load would lose most of it."""
        if named.is_builtin:
            return
        state = named.optimizer.state_dict().get("state", {})
        owned = [state.get(at) for at, tensor in enumerate(named.parameters) if id(tensor) in self._owned]
        if any(map(self._hosts[named.name].must_move, leaves(owned))):
            raise TaskError(
                f"{type(named.optimizer).__name__} keeps state where offload_optimizer can't reach it. Keep it in "
                "`state[parameter]`, or make the optimizer that it wraps an attribute. Or turn offload_optimizer off."
            )

    def _tensors(self, named: NamedOptimizer) -> list[torch.Tensor]:
        """They keep the optimizer's order, so that it draws the same random numbers for each."""
        return [tensor for tensor in dict.fromkeys(named.parameters) if id(tensor) in self._owned]

    def _pieces(self, tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
        """Without tensors there is one empty piece, since the optimizer must still be called."""
        pieces: list[list[torch.Tensor]] = [[]]
        size = 0
        for tensor in tensors:
            if pieces[-1] and size + tensor.nbytes > self._piece_bytes:
                pieces.append([])
                size = 0
            pieces[-1].append(tensor)
            size += tensor.nbytes
        return pieces


@contextmanager
def _showing_only(optimizer: torch.optim.Optimizer, piece: Piece) -> Iterator[None]:
    """Replace all other parameters by an empty one without state. The piece's tensors keep their positions."""
    shown = set(piece)
    groups = [group for each in optimizers_in(optimizer) for group in each.param_groups]
    lists = [(group["params"], list(group["params"])) for group in groups]
    empty = nn.Parameter(piece[0].new_empty(0) if piece else torch.empty(0))
    hidden = [
        (table, {key: table.pop(key) for key in list(table) if torch.is_tensor(key) and key not in shown})
        for table in state_tables(optimizer)
    ]
    for live, parameters in lists:
        live[:] = [each if each in shown else empty for each in parameters]
    try:
        yield
    finally:
        for live, parameters in lists:
            live[:] = parameters
        for table, entries in hidden:
            table.pop(empty, None)
            table.update(entries)
