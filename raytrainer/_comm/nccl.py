"""An NCCL communicator that a worker can leave at any moment.

`abort` ends the kernels that wait for a peer, but it doesn't reliably end a call on the host. torch holds the
communicator's lock while it connects, so `abort` waits too, and a launch that is under way goes on polling the
aborted communicator. So all calls run in order on a thread of their own, which the worker can stop waiting for.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import torch

from raytrainer._core.device_errors import sticky_error
from raytrainer._core.errors import ClusterError, ConfigError, PeerLostError

CONNECT_SECONDS = 180.0
_POLL_SECONDS = 0.05
_CAUSED_BY_A_PEER = "remote process exited"

AllGather = Callable[[Any], list[Any]]
"""Gathers a value from every rank without NCCL, and raises `PeerLostError` if a rank is gone."""


class Communicator:
    """Runs NCCL calls in order on a background thread, so that the worker can abandon them."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "raytrainer-nccl")
        self._backend, self._aborted = Future[Any](), Future[None]()
        self._failure: Exception | None = None

    @property
    def was_aborted(self) -> bool:
        return self._backend.done() and self._aborted.done()

    def connect(
        self,
        make_backend: Callable[[], Any],
        device: torch.device,
        all_gather: AllGather,
        *,
        all_to_all: bool,
    ) -> None:
        """Connect to the other workers. All of them must call this, and all succeed or fail together.

        NCCL's errors don't distinguish a dead peer from a wrong setting. So the workers stay in touch through
        `all_gather`, and report a configuration error only if all of them still answer after the failure.
        """
        _refuse_shared_gpus(all_gather(_gpu_id(device)))
        torch.accelerator.empty_cache()  # NCCL allocates outside torch's cache.

        def start() -> None:
            self._backend.set_result(backend := make_backend())
            _warm_up(backend, device, all_to_all)

        started, deadline = self._submit(start, device), time.monotonic() + CONNECT_SECONDS
        while True:
            wait([started], _POLL_SECONDS)
            done, failures = zip(*all_gather(_connection_state(started, deadline, device)), strict=True)
            if any(failures):
                all_gather(None)
                raise _misconfigured(failures)
            if all(done):
                return

    def launch(self, collective: Callable[[Any], Any], device: torch.device) -> Future[Any]:
        """Call `collective` with torch's backend. Its kernel runs after the work queued on the caller's stream."""
        return self._submit(lambda: collective(self._backend.result()), device)

    def finish(self, launch: Future[Any]) -> None:
        """Wait until the collective is launched, then make the caller's stream (not the host) wait for it."""
        wait([launch, self._aborted], return_when=FIRST_COMPLETED)
        if self._aborted.done():
            raise PeerLostError("NCCL was aborted")
        launch.result().wait()

    def abort(self) -> None:
        """Abort the communicator without blocking. Any thread may call this."""
        with suppress(InvalidStateError):  # Another thread has already aborted it.
            self._aborted.set_result(None)
            self._thread.shutdown(wait=False, cancel_futures=True)
            self._backend.add_done_callback(_abort_in_background)

    def _submit(self, call: Callable[[], Any], device: torch.device) -> Future[Any]:
        stream = torch.accelerator.current_stream(device)

        def on_caller_stream() -> Any:
            if self._failure:  # On the other workers, this call would pair up with the one that failed.
                raise self._failure
            try:
                with stream:
                    return call()
            except Exception as error:
                self._failure = error
                raise

        try:
            return self._thread.submit(on_caller_stream)
        except RuntimeError:
            raise PeerLostError("NCCL was aborted") from None


def _abort_in_background(backend: Future[Any]) -> None:
    threading.Thread(target=backend.result().abort, name="raytrainer-nccl-abort", daemon=True).start()


def _warm_up(backend: Any, device: torch.device, all_to_all: bool) -> None:
    """Run each kind of collective once, since NCCL opens connections and allocates buffers on first use."""
    values = torch.zeros(backend.size(), dtype=torch.float32, device=device)
    backend.reduce(values, 0).wait()
    backend.broadcast(values, 0).wait()
    backend._reduce_scatter_base(part := values[:1].clone(), values).wait()
    backend._allgather_base(values, part).wait()
    if all_to_all:
        ones = [1] * backend.size()
        backend.alltoall_base(torch.empty_like(values), values, ones, ones).wait()
    torch.accelerator.current_stream(device).synchronize()


def _connection_state(
    started: Future[None], deadline: float, device: torch.device
) -> tuple[bool, str | None]:
    """Return whether this worker has connected, and the reason if it has failed to."""
    if not started.done():
        return False, f"no connection after {CONNECT_SECONDS:g} s" if time.monotonic() > deadline else None
    if (error := started.exception()) is None:
        return True, None
    if broken := sticky_error(device):
        raise broken
    return False, f"{type(error).__name__}: {error}"


def _misconfigured(failures: tuple[str | None, ...]) -> ClusterError:
    reports = [
        (_CAUSED_BY_A_PEER in failure, rank, failure) for rank, failure in enumerate(failures) if failure
    ]
    _, rank, failure = min(reports)
    return ClusterError(
        f"NCCL can't connect the workers, though all of them are alive. Rank {rank} reports:\n\n{failure}\n\n"
        "Check NCCL's settings on the nodes, such as NCCL_SOCKET_IFNAME, and the size of /dev/shm. With "
        "NCCL_DEBUG=INFO there, NCCL logs what it tries. Then run the same command again."
    )


def _gpu_id(device: torch.device) -> str:
    """Identify a GPU as NCCL does, which treats different host ids as different machines."""
    uuid = torch.get_device_module(device).get_device_properties(device).uuid
    return f"{os.environ.get('NCCL_HOSTID', '')}/{uuid}"


def _refuse_shared_gpus(gpus: list[str]) -> None:
    first_rank: dict[str, int] = {}
    for rank, gpu in enumerate(gpus):
        if first_rank.setdefault(gpu, rank) != rank:
            raise ConfigError(
                f"The workers of ranks {first_rank[gpu]} and {rank} are on the same GPU, and NCCL allows only "
                "one worker on each. Give each a whole one with Cluster(resources={'GPU': 1}), or use fewer "
                "workers: the result is the same."
            )
