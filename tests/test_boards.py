"""When workers share memory, and when they must not."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raytrainer._engine.boards import Board

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


def connect(addresses=("here", "here"), tamper=lambda value: value):
    values, barrier = {}, threading.Barrier(len(addresses), timeout=60)

    def join(rank):
        def share(value):
            values[rank] = tamper(value) if rank else value
            barrier.wait()
            shared = [values[peer] for peer in sorted(values)]
            barrier.wait()
            return shared

        return Board.connect(rank, addresses[rank], share)

    with ThreadPoolExecutor(len(addresses)) as pool:
        return list(pool.map(join, range(len(addresses))))


def open_boards():
    gc.collect()
    return sum("memfd:raytrainer" in os.path.realpath(file) for file in os.scandir("/proc/self/fd"))


def test_messages_of_any_type_stay_whole_while_the_board_grows_and_its_files_end_with_it():
    before = open_boards()
    writer, reader = connect()
    for size in (3, 100_001, 5):
        writer.rewind()
        messages = [torch.rand(size).to(kind) for kind in (torch.bfloat16, torch.complex128, torch.float32)]
        places = list(map(writer.write, messages))
        assert all(
            reader.read(0, at, like=sent).equal(sent) for at, sent in zip(places, messages, strict=True)
        )
    assert open_boards() > before
    del writer, reader
    assert open_boards() == before


def test_nobody_shares_memory_unless_all_can(tmp_path, monkeypatch):
    before = open_boards()
    assert connect(["here", "here", "there"]) == [None] * 3
    with (tmp_path / "stranger").open("w") as stranger:
        for path in (f"/proc/self/fd/{stranger.fileno()}", "/proc/0/fd/9"):  # as from another container

            def misled(value, path=path):
                return (value[0], path, value[2]) if isinstance(value, tuple) else value

            assert connect(tamper=misled) == [None] * 2
    monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", "0")
    assert connect() == [None] * 2
    assert open_boards() == before
