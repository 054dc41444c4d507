"""Stands in for torch's NCCL back end. It moves the values over gloo, keeps NCCL's rules, and hangs as NCCL does.

- It takes only dense, contiguous tensors on the device. It has no send or receive, so no tags.
- All ranks must make the same calls in the same order.
- A collective's tensors may be touched only after `wait`, which holds up the stream and not the host.
- It never reports a dead peer. A kernel waits until `abort`, and then leaves garbage behind.
- As in torch, `abort` ends neither the wait for the first connection nor a launch that is held up.
"""

import os
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from types import SimpleNamespace

import torch
import torch.distributed as dist

from raytrainer._comm import backends
from simulated_gpu.memory import addresses, check_ready, is_on_gpu, on_host
from simulated_gpu.runtime import RuleError, gpu

_KINDS = ["reduce", "broadcast", "alltoall_base", "_allgather_base", "_reduce_scatter_base"]


class Work:
    def __init__(self, kind, source, target, root=-1, received=(), sent=()):
        self.kind, self.root, self.received, self.sent = kind, root, received, sent
        self.source, self.target = on_host(source), target if target is None else on_host(target)
        self.done = threading.Event()
        gpu.in_use[self] = addresses(source), range(0) if target is None else addresses(target)
        self._held = source, target  # As in torch, their memory isn't reused before `wait`.

    def wait(self):
        gpu.in_use.pop(self, None)
        self._held = None
        gpu.queue.append(self.done)


class ProcessGroupNCCL:
    queue_depth = 1024
    """A launch is held up while this many collectives have not ended."""

    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace(blocking=1))

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size, self._blocking = store, rank, size, options.config.blocking
        self._lock, self._ready, self._aborted = threading.Lock(), threading.Event(), False
        self._works, self._unfinished = SimpleQueue(), deque()
        self._gloo = self._failure = None

    def size(self):
        return self._size

    def eager_connect_single_device(self, device):
        threading.Thread(target=self._serve, name="simulated-nccl", daemon=True).start()
        if self._blocking:
            self._ready.wait()

    def reduce(self, tensor, root):
        return self._launch("reduce", tensor, tensor if root == self._rank else None, root=root)

    def broadcast(self, tensor, root):
        return self._launch("broadcast", tensor, None if root == self._rank else tensor, root=root)

    def alltoall_base(self, output, input, output_split_sizes, input_split_sizes):
        return self._launch(
            "alltoall_base", input, output, received=output_split_sizes, sent=input_split_sizes
        )

    def _allgather_base(self, output, input):
        _check_sizes(output, input, self._size)
        return self._launch("_allgather_base", input, output)

    def _reduce_scatter_base(self, output, input):
        _check_sizes(input, output, self._size)
        return self._launch("_reduce_scatter_base", input, output)

    def abort(self):
        with self._lock:
            self._aborted = True
            for work in self._unfinished:
                if work.target is not None and not work.done.is_set():
                    work.target.view(-1).view(torch.uint8).fill_(255)  # NaN in every type of float
                work.done.set()
        self._works.put(None)
        if self._gloo is not None:
            backends.break_gloo(self._gloo, [rank for rank in range(self._size) if rank != self._rank])

    def _launch(self, kind, source, target, **details):
        gpu.check()
        for tensor in [source] if target is None else [source, target]:
            if not is_on_gpu(tensor) or tensor.is_sparse or not tensor.is_contiguous():
                raise RuleError(f"NCCL's {kind} takes only dense, contiguous tensors on the device")
            check_ready(tensor, kind, writes=tensor is target)
        with self._lock:
            self._poll(self._ready.is_set)
            if self._failure or self._aborted:
                raise dist.DistBackendError(self._failure or "NCCL communicator was aborted")
            while self._unfinished and self._unfinished[0].done.is_set():
                self._unfinished.popleft()
            self._unfinished.append(work := Work(kind, source, target, **details))
        self._works.put(work)
        if len(self._unfinished) > self.queue_depth:
            self._poll(lambda: work.done.is_set() and not self._aborted)
        return work

    def _poll(self, condition):
        deadline = time.monotonic() + int(os.environ.get("TORCH_NCCL_NONBLOCKING_TIMEOUT", 1800))
        while not condition():
            if time.monotonic() > deadline:
                raise dist.DistBackendError("NCCL timeout")
            time.sleep(0.005)

    def _serve(self):
        interface = os.environ.get("NCCL_SOCKET_IFNAME", "lo")
        if interface not in dict(socket.if_nameindex()).values():
            self._failure = "NCCL error: invalid usage\nLast error:\nBootstrap : no socket interface found"
            self._ready.set()
            return
        with suppress(RuntimeError):  # a peer is gone, and nobody is told
            self._gloo = backends.connect_gloo(self._store, self._rank, self._size, "127.0.0.1")
            self._ready.set()
            for work in iter(self._works.get, None):
                self._run(work)
                del work
        self._watchdog()

    def _run(self, work):
        result = None
        if mismatch := self._mismatch(work):
            gpu.error = lambda: RuleError(f"The ranks' collectives don't match: {mismatch}")
        elif work.kind == "alltoall_base":
            result = torch.empty_like(work.target)
            self._gloo.alltoall_base(result, work.source, work.received, work.sent).wait()
        elif work.kind == "_allgather_base":
            result = torch.empty_like(work.target)
            self._gloo._allgather_base(result, work.source).wait()
        elif work.kind == "_reduce_scatter_base":
            self._gloo.allreduce(total := work.source.clone()).wait()
            result = total.chunk(self._size)[self._rank]
        else:
            result = work.source.clone()
            getattr(self._gloo, work.kind)(result, work.root).wait()
        with self._lock:
            if result is not None and work.target is not None and not self._aborted:
                work.target.copy_(result)
            work.source = work.target = None
            work.done.set()

    def _mismatch(self, work):
        """Every rank's call, if they differ."""
        uneven, nothing = work.kind == "alltoall_base", [0] * self._size
        call = [
            _KINDS.index(work.kind),
            work.root,
            work.source.itemsize,
            0 if uneven else work.source.numel(),
        ]
        mine = torch.tensor([*call, *(work.sent or nothing), *(work.received or nothing)])
        everyones = [torch.empty_like(mine) for _ in range(self._size)]
        self._gloo.allgather([everyones], [mine]).wait()
        calls, sent, received = torch.stack(everyones).split([len(call), self._size, self._size], dim=1)
        if (calls == calls[0]).all() and sent.equal(received.T):
            return None
        return [f"{_KINDS[kind]} of {count} values, root {root}" for kind, root, _, count in calls.tolist()]

    def _watchdog(self):
        """What torch does by default once a collective has failed."""
        if self._ready.is_set() and not self._aborted:
            with self._lock:
                time.sleep(4 * int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15_000)) / 1000)
            if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0":
                os.abort()


def _check_sizes(whole, part, ranks):
    if whole.dtype != part.dtype or whole.numel() != ranks * part.numel():
        raise RuleError("NCCL takes an equal part of the same type from each rank")
