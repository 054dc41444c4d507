"""The workers of one generation, and the ways in which they exchange messages."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

import torch

from raytrainer._comm import backends
from raytrainer._comm.nccl import Communicator
from raytrainer._comm.shared_memory import SharedMemoryBuffer, can_share_memory
from raytrainer._comm.tree import Combine, Tree, frame, unframe
from raytrainer._comm.unix_sockets import UnixSocketMesh
from raytrainer._comm.waiter import Waiter
from raytrainer._core.compute_timer import ComputeTimer
from raytrainer._core.device import is_gpu
from raytrainer._core.errors import PeerLostError

T = TypeVar("T")
Message = tuple[int, memoryview]
"""Bytes, and the peer that they go to or come from."""
_CLOSED = "the group was closed"

# Read-only buffers are only ever sent.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


class Work(NamedTuple):
    """A message under way."""

    handle: Any
    on_gpu: bool = False


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    generation: int
    rank: int
    size: int


class Group:
    """Messages between workers. Every member must make the same calls in the same order.

    Small messages travel over a `Tree`, CPU tensors over gloo, and CUDA tensors over NCCL. CPU workers on one
    machine take a short cut: a `SharedMemoryBuffer` for each step's tensors.
    """

    def __init__(self, rank: int = 0, size: int = 1, timer: ComputeTimer | None = None) -> None:
        self.rank, self.size = rank, size
        self.timer = timer if timer and size > 1 else ComputeTimer()
        """It is paused during every wait for a peer. A worker that is alone needs none."""
        self._waiter, self._nccl = Waiter(), Communicator()
        self._tree = Tree(rank, size)
        self._store: Any = None
        self._gloo: Any = None
        self._mesh: UnixSocketMesh | None = None
        self._closed = False
        self.waiting, self.arrivals = False, 0
        self.shared_gradients: SharedMemoryBuffer | None = None
        self.shared_weights: SharedMemoryBuffer | None = None
        """There are two, since a quick worker writes its next gradients while a slow one still reads the weights."""

    def connect(self, at: Rendezvous, address: str) -> None:
        """Connect to the peers. This is not in the constructor, so that `close` can end the wait for them."""
        if self.size == 1:
            return
        self.check_open()
        try:
            self._store = backends.connect_store(at.host, at.port, f"generation-{at.generation}")
            self._gloo = self._waiter.start(partial(_connect, self._tree, self._store, at, address))
        except (OSError, RuntimeError) as error:
            raise PeerLostError(f"could not connect to the other workers: {error}") from None
        self.check_open()

    def connect_gpus(self, device: torch.device, *, all_to_all: bool) -> None:
        """With `all_to_all`, every pair of GPUs connects now, while there is memory for it."""
        if self.size > 1:
            make_backend = partial(backends.connect_nccl, self._store, self.rank, self.size, device)
            self._nccl.connect(make_backend, device, self.share, all_to_all=all_to_all)

    def share_memory(self, address: str) -> None:
        """Switch to shared memory, if all workers are on one machine."""
        machine = address if can_share_memory() else None
        if self.size > 1 and (mesh := UnixSocketMesh.connect(self.rank, machine, self.share)):
            self._mesh = mesh
            self.check_open()  # An earlier `close` could not close the new sockets.
            self.shared_gradients = SharedMemoryBuffer(self.rank, mesh)
            self.shared_weights = SharedMemoryBuffer(self.rank, mesh)

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    @property
    def has_aborted_nccl(self) -> bool:
        return self._nccl.was_aborted

    def close(self) -> None:
        """Break the connections, from any thread. Whoever waits on them, here or elsewhere, wakes."""
        if self._closed:
            return
        self._closed = True
        self._tree.close()
        if self._mesh:
            self._mesh.close()
        if self._gloo is not None:
            backends.break_gloo(self._gloo, self.peers)
        self._waiter.abandon(_CLOSED)
        self._nccl.abort()  # This comes last, so that the step that it wakes can't reach any peer.

    def check_open(self) -> None:
        if self._closed:
            raise PeerLostError(_CLOSED)

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        return Work(_guarded(self._gloo.send, [tensor], peer, tag))

    def receive(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        return Work(_guarded(self._gloo.recv, [tensor], peer, tag))

    def reduce(self, tensor: torch.Tensor, owner: int) -> Work:
        return self._launch(methodcaller("reduce", _real(tensor), owner), tensor.device)

    def broadcast(self, tensor: torch.Tensor, owner: int) -> Work:
        return self._launch(methodcaller("broadcast", tensor.view(torch.uint8), owner), tensor.device)

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> Work:
        """Fill `whole` with every rank's `part`, in rank order. torch's public variant makes a second copy."""
        collective = methodcaller("_allgather_base", whole.view(torch.uint8), part.view(torch.uint8))
        return self._launch(collective, whole.device)

    def reduce_scatter(self, part: torch.Tensor, whole: torch.Tensor) -> Work:
        """Fill `part` with this rank's share of the sum of every rank's `whole`."""
        return self._launch(methodcaller("_reduce_scatter_base", _real(part), _real(whole)), whole.device)

    def all_to_all(
        self,
        outgoing: Sequence[Sequence[torch.Tensor]],
        incoming: Sequence[Sequence[int]],
        dtype: torch.dtype,
        device: torch.device,
    ) -> list[torch.Tensor]:
        """Send each rank its `outgoing` tensors. Returns flat ones of `dtype`, of the lengths that each rank sends."""
        parts = [tensor.reshape(-1).contiguous().view(torch.uint8) for each in outgoing for tensor in each]
        outbox = torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device=device)
        inbox = torch.empty(sum(map(sum, incoming)), dtype=dtype, device=device)
        sent = [sum(tensor.nbytes for tensor in each) for each in outgoing]
        received = [sum(lengths) * dtype.itemsize for lengths in incoming]
        collective = methodcaller("alltoall_base", inbox.view(torch.uint8), outbox, received, sent)
        self.wait([self._launch(collective, device)])
        return list(inbox.split([length for lengths in incoming for length in lengths]))

    def wait(self, works: Sequence[Work]) -> None:
        with self.awaiting_peers():
            for launch in (work.handle for work in works if work.on_gpu):
                _guarded(self._nccl.finish, launch)
                self.arrivals += 1
            for _ in self._waiter.arrivals([w.handle for w in works if not w.on_gpu]):
                self.arrivals += 1

    def swap(self, outgoing: Iterable[Message], incoming: Iterable[Message]) -> None:
        """Send and fill byte buffers. Those between two workers pair up in their order."""
        works = [self.receive(_as_tensor(buffer), peer, tag=0) for peer, buffer in incoming if len(buffer)]
        self.wait(
            works + [self.send(_as_tensor(buffer), peer, tag=0) for peer, buffer in outgoing if len(buffer)]
        )

    def share(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order. Floats arrive bit for bit."""
        if self.size == 1:
            return [value]
        return json.loads(b"[%b]" % self._all_reduce(json.dumps(value).encode(), b",".join))

    def share_bytes(self, payload: bytes) -> list[bytes]:
        """Every rank's bytes, in rank order."""
        return [payload] if self.size == 1 else unframe(self._all_reduce(frame(payload), b"".join))

    def merge(self, value: T, merge: Callable[[list[T]], T]) -> T:
        """All ranks' JSON values, merged into one. Unlike with `share`, no worker has to read them all.

        `merge` gets the values of consecutive ranks in order, and some of those may be its own results.
        """

        def combine(messages: list[bytes]) -> bytes:
            return json.dumps(merge(list(map(json.loads, messages)))).encode()

        return value if self.size == 1 else json.loads(self._all_reduce(json.dumps(value).encode(), combine))

    @contextmanager
    def awaiting_peers(self) -> Iterator[None]:
        self.waiting = self.size > 1
        try:
            with self.timer.paused():
                yield
        finally:
            self.waiting = False

    def _all_reduce(self, message: bytes, combine: Combine) -> bytes:
        self.check_open()  # A closed connection may still deliver what it had buffered.
        with self.awaiting_peers():
            combined = self._tree.all_reduce(message, combine)
            self.arrivals += 1
        return combined

    def _launch(self, collective: Callable[[Any], Any], device: torch.device) -> Work:
        if is_gpu(device):
            return Work(self._nccl.launch(collective, device), on_gpu=True)
        return Work(_guarded(collective, self._gloo))


def _connect(tree: Tree, store: Any, at: Rendezvous, address: str) -> Any:
    """Returns gloo's backend."""
    tree.connect(store, address)
    return backends.connect_gloo(store, at.rank, at.size, address)


def _as_tensor(buffer: memoryview) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _guarded(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except RuntimeError as error:
        raise PeerLostError(str(error)) from None
