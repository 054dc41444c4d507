"""Builds torch's process groups directly, so that a worker can leave one and join another.

`init_process_group` keeps global state that a broken group would poison. The options used here are
private to torch, and are used nowhere else.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

CONNECT_TIMEOUT = timedelta(seconds=60)
_REACH_TIMEOUT = timedelta(seconds=5)
# Collectives never time out. The driver detects dead and stuck workers, and can tell which one it is.
NEVER = timedelta(days=30)
_UNUSED_TAG = 2**31 - 1
# torch reacts to an NCCL failure by ending or stalling the process. These settings let a survivor carry on.
_NCCL_ENVIRONMENT = {
    # If the watchdog aborted a collective silently, its garbage output could be taken for a result.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # It would turn async error handling back on.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # The watchdog would sleep for a minute on each failed collective, holding a lock that launches need.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # The watchdog would end the process on a device-side assert, which would look like a lost machine.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "NCCL_COMM_BLOCKING": "0",  # It would override the communicator's own setting.
}
# This timeout ends abandoned NCCL calls. It is long because it also ends a launch that waits for a slow peer.
_NCCL_CALL_SECONDS = 600


def listen(host: str) -> socket.socket:
    """Listen on a free port of `host` only."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def address_for_peers(node_address: str) -> str:
    """The address at which gloo listens too: that of its interface, if the user has chosen one."""
    if not (interface := _chosen_interface()):
        return node_address
    import psutil  # A served model imports this module too, and may lack psutil.

    found = psutil.net_if_addrs().get(interface, [])
    for family in (socket.AF_INET, socket.AF_INET6):
        for each in found:
            if each.family == family:
                return each.address
    raise OSError(
        f"GLOO_SOCKET_IFNAME is {interface!r}, but {node_address} has no such interface with an address"
    )


def serve_store(host: str) -> dist.TCPStore:
    """Start the rendezvous store on `host` only. By default it would listen on every interface."""
    listener = listen(host)
    port = listener.getsockname()[1]
    with _silenced_stderr():
        return dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def connect_store(host: str, port: int, prefix: str) -> dist.Store:
    """Connect to the rendezvous store. A plain socket tries first, since torch keeps retrying a closed port."""
    socket.create_connection((host, port), _REACH_TIMEOUT.total_seconds()).close()
    with _silenced_stderr():
        store = dist.TCPStore(host, port, timeout=_REACH_TIMEOUT)
    store.set_timeout(CONNECT_TIMEOUT)
    return dist.PrefixStore(prefix, store)


def connect_gloo(store: dist.Store, rank: int, size: int, address: str) -> Any:
    # Without this, each worker asks the driver's store for its peers' addresses one by one.
    os.environ.setdefault("GLOO_ENABLE_STORE_V2_API", "1")
    gloo: Any = dist.ProcessGroupGloo
    interface = _chosen_interface()
    options = gloo._Options()
    with _new_threads_never_preempt():
        device = gloo.create_device(**{"interface": interface} if interface else {"hostname": address})
    options._devices = [device]
    options._timeout = CONNECT_TIMEOUT
    backend = gloo(dist.PrefixStore("gloo", store), rank, size, options)
    backend._set_default_timeout(NEVER)
    return backend


def break_gloo(backend: Any, peers: list[int]) -> None:
    """Close all of a gloo group's connections by forcing a timeout. gloo's `abort()` closes none."""
    # Try every peer, since a connection that is already broken raises before it can time out.
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def connect_nccl(store: dist.Store, rank: int, size: int, device: torch.device) -> Any:
    """Create an NCCL backend. It can be aborted as soon as this returns, while it connects in the background."""
    os.environ.update(_NCCL_ENVIRONMENT)
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(_NCCL_CALL_SECONDS))
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = NEVER
    options.config.blocking = 0
    backend = nccl(dist.PrefixStore("nccl", store), rank, size, options)
    backend.eager_connect_single_device(device)
    return backend


def _chosen_interface() -> str:
    return os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]


@contextlib.contextmanager
def _new_threads_never_preempt() -> Iterator[None]:
    """Threads that start inside get their full share of a core, but waking up doesn't interrupt another thread.

    gloo's network thread spins while a connection's lock is held. If it has taken the core from the lock's
    holder, it spins through its whole time slice.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    try:
        _set_policy(os.SCHED_BATCH)
        yield
    finally:
        _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with contextlib.suppress(OSError):  # A sandbox may refuse it, which only costs speed.
        os.sched_setscheduler(0, policy, os.sched_param(0))


@contextlib.contextmanager
def _silenced_stderr() -> Iterator[None]:
    """Hide the warning that torch's C++ code prints for an address with no DNS name. Failures still raise."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
