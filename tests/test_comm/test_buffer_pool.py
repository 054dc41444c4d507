"""The copies that a save or a snapshot makes."""

import numpy as np
import pytest
import safetensors.torch
import torch

from raytrainer._comm.buffer_pool import BufferPool
from raytrainer._core.tensorfile import TensorFile, bytes_of, pack


def test_safetensors_reads_what_is_packed_whatever_the_types_and_layouts():
    grid = torch.arange(24.0).reshape(2, 3, 2, 2)
    kinds = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float8_e4m3fn]
    tensors = {str(kind): torch.arange(3).to(kind) for kind in kinds} | {
        "whole": grid,
        "shared": grid[1],
        "channels last": grid.contiguous(memory_format=torch.channels_last),
        "expanded": torch.ones(1).expand(5),
        "learnt": torch.nn.Parameter(torch.tensor(2.0)),
        'nothing "ü"': torch.empty(0, 4),
    }
    tensors |= {"large": torch.rand(300, 1000), "large and transposed": torch.rand(300, 1000).T}
    content, file = bytes(pack(tensors, {"note": "ü"})), TensorFile(tensors, {"note": "ü"})
    assert b"".join(file.pieces()) == content
    assert list(map(len, file.pieces())) == file.piece_sizes()
    read = safetensors.torch.load(content)
    torch.testing.assert_close(read, tensors, atol=0, rtol=0)


@pytest.mark.parametrize("size", [0, 3])
def test_a_tensors_bytes_are_its_own_memory_and_leave_it_resizable(size):
    tensor = torch.zeros(size, dtype=torch.uint8)
    bytes_of(tensor)[:] = b"\x07" * size
    assert tensor.tolist() == [7] * size
    assert len(tensor.resize_(100)) == 100


def address(memory):
    return np.asarray(memory).ctypes.data


@pytest.mark.parametrize(
    "holder", [lambda lent: lent[5:9], lambda lent: torch.frombuffer(lent, dtype=torch.uint8)]
)
def test_memory_is_reused_only_when_nothing_refers_to_it(holder):
    buffer_pool = BufferPool()
    lent = buffer_pool.allocate(1 << 20)
    first, held = address(lent), holder(lent)
    del lent
    other = buffer_pool.allocate(1 << 20)
    assert address(other) != first
    del held
    assert address(buffer_pool.allocate((1 << 20) + 100)) == first
