"""When workers share memory, and when they must not."""

import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raytrainer._comm.shared_memory import SharedMemoryBuffer, can_share_memory
from raytrainer._comm.unix_sockets import UnixSocketMesh
from raytrainer._core.errors import PeerLostError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def together(work, size):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, range(size)))


def connect(addresses=("here", "here"), tamper=lambda value: value):
    values, barrier = {}, threading.Barrier(len(addresses), timeout=60)

    def join(rank):
        def share(value):
            values[rank] = value
            barrier.wait()
            shared = [values[peer] if peer == rank else tamper(values[peer]) for peer in sorted(values)]
            barrier.wait()
            return shared

        return UnixSocketMesh.connect(rank, addresses[rank], share)

    return together(join, len(addresses))


def open_buffers():
    gc.collect()
    return sum("memfd:raytrainer" in os.path.realpath(file) for file in os.scandir("/proc/self/fd"))


def test_messages_of_any_type_stay_whole_while_the_buffer_grows_and_its_files_end_with_it(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    before = open_buffers()
    mesh = connect()
    writer, reader = together(lambda rank: SharedMemoryBuffer(rank, mesh[rank]), 2)
    for size in (3, 100_001, 5):
        writer.rewind()
        messages = [torch.rand(size).to(kind) for kind in (torch.bfloat16, torch.complex128, torch.float32)]
        places = list(map(writer.write, messages))
        assert all(
            reader.read(0, at, sent.dtype, len(sent)).equal(sent)
            for at, sent in zip(places, messages, strict=True)
        )
    assert open_buffers() > before
    del writer, reader
    assert open_buffers() == before


def test_nobody_connects_unless_all_can(monkeypatch):
    def as_from_another_container(value):
        return (value[0], f"{value[1]}?") if isinstance(value, tuple) else value

    assert all(connect(["here"] * 3))
    assert connect(["here", "here", "there"]) == [None] * 3
    assert connect(tamper=as_from_another_container) == [None] * 2
    assert connect(["here", None]) == connect([None, None]) == [None] * 2
    assert can_share_memory()
    monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", "0")
    assert not can_share_memory()


@pytest.mark.parametrize("closer", [0, 1])
def test_a_waiting_worker_wakes_when_either_end_closes(closer):
    mesh = connect()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(SharedMemoryBuffer, 0, mesh[0])
        mesh[closer].close()
        assert isinstance(waiting.exception(60), PeerLostError)
