"""Builds torch's process groups directly, so that a worker can leave one and join another.

`init_process_group` keeps global state that a broken group would poison. The options used here are
private to torch, and are used nowhere else.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

CONNECT_TIMEOUT = timedelta(seconds=60)
_REACH_TIMEOUT = timedelta(seconds=5)
# A slow peer is no fault: the driver notices dead and stuck workers, and knows which one it is.
NEVER = timedelta(days=30)
_UNUSED_TAG = 2**31 - 1
# torch's own answers to a failure all end or stall the process. A survivor must live on, and at once.
_NCCL_ENVIRONMENT = {
    # The watchdog must not abort unseen, or an aborted collective's garbage could pass for a result.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # it would switch that handling on again
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # The watchdog would sleep for a minute on each failed collective, holding a lock that launches need.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # The watchdog would end the process on a device-side assert, which would then pass for a lost machine.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "NCCL_COMM_BLOCKING": "0",  # it overrides the communicator's own setting
}
# It ends a call that a worker has stopped waiting for, but also a launch that is held up by a slow peer.
_NCCL_CALL_SECONDS = 600


def serve_store(host: str) -> dist.TCPStore:
    """Host a rendezvous on one address. By itself the store would listen on all of them."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    with _muted():
        return dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def connect_store(host: str, port: int, prefix: str) -> dist.Store:
    """A plain connection comes first, since torch would go on retrying a port that is closed."""
    socket.create_connection((host, port), _REACH_TIMEOUT.total_seconds()).close()
    with _muted():
        store = dist.TCPStore(host, port, timeout=_REACH_TIMEOUT)
    store.set_timeout(CONNECT_TIMEOUT)
    return dist.PrefixStore(prefix, store)


def connect_gloo(store: dist.Store, rank: int, size: int, address: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    options = gloo._Options()
    options._devices = [
        gloo.create_device(**{"interface": interface} if interface else {"hostname": address})
    ]
    options._timeout = CONNECT_TIMEOUT
    backend = gloo(dist.PrefixStore("gloo", store), rank, size, options)
    backend._set_default_timeout(NEVER)
    return backend


def break_gloo(backend: Any, peers: list[int]) -> None:
    """`abort()` closes nothing. A timeout does: gloo then closes all the group's connections."""
    for peer in peers:  # a connection that is already broken raises before it can time out
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def connect_nccl(store: dist.Store, rank: int, size: int, device: torch.device) -> Any:
    """Returns once the communicator exists, so that `abort` finds it. It goes on connecting in the background."""
    os.environ.update(_NCCL_ENVIRONMENT)
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(_NCCL_CALL_SECONDS))
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = NEVER
    options.config.blocking = 0
    backend = nccl(dist.PrefixStore("nccl", store), rank, size, options)
    backend.eager_connect_single_device(device)
    return backend


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Each connection to a store warns, from C++, where its address has no DNS name. Failures still raise."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
