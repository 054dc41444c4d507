"""Tensors on the simulated GPU. Each is a plain torch tensor, whose memory a host tensor can also address."""

import torch

from simulated_gpu.runtime import TYPE, RuleError, gpu

aten, _Key = torch.ops.aten, torch._C.DispatchKey
CPU_KERNEL, SPARSE_CPU_KERNEL = torch._C.DispatchKeySet(_Key.CPU), torch._C.DispatchKeySet(_Key.SparseCPU)


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.device.type == TYPE


def on_host(tensor):
    """The same memory as a CPU tensor."""
    if tensor.is_sparse:
        return _sparse_like(tensor, on_host, "cpu")
    storage = getattr(tensor.untyped_storage(), "host", None)
    empty = torch.empty(0, dtype=tensor.dtype)
    return (
        empty
        if storage is None
        else empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    )


def on_gpu(tensor):
    """The same memory as a tensor on the simulated GPU."""
    if tensor.is_sparse:
        return _sparse_like(tensor, on_gpu, TYPE)
    return rebind(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def rebind(tensor, host):
    """Give `tensor` the memory and the shape of `host`."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(TYPE, 0), memory.nbytes()
    )
    storage.host = memory
    gpu.largest_tensor = max(gpu.largest_tensor, memory.nbytes())
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)
    return tensor


def clone_storage(storage, plain=torch.UntypedStorage.clone):
    """`deepcopy` would ask the device's allocator, and this one has none."""
    if storage.device.type != TYPE:
        return plain(storage)
    gpu.drain()
    return on_gpu(torch.empty(0, dtype=torch.uint8).set_(storage.host.clone())).untyped_storage()


def addresses(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(
        tensor.data_ptr(), tensor.data_ptr() + ((last + 1) * tensor.itemsize if tensor.numel() else 0)
    )


def check_ready(tensor, what, writes):
    """Raise where a real kernel would race with an upload or a collective."""
    if tensor.is_sparse:
        return
    if getattr(tensor.untyped_storage(), "uploading", False):
        raise RuleError(f"{what} uses a tensor whose upload on another stream it has not waited for")
    for read, written in list(gpu.in_use.values()):
        mine = addresses(tensor)
        for theirs in [written, read] if writes else [written]:
            if max(mine.start, theirs.start) < min(mine.stop, theirs.stop):
                raise RuleError(f"{what} uses the tensor of a collective that it has not waited for")


def _sparse_like(tensor, convert, device):
    indices, values = convert(tensor._indices()), convert(tensor._values())
    options = {"dtype": tensor.dtype, "layout": torch.sparse_coo, "device": values.device}
    return aten._sparse_coo_tensor_with_dims_and_tensors.default.redispatch(
        SPARSE_CPU_KERNEL,
        *(tensor.sparse_dim(), tensor.dense_dim(), tensor.shape, indices, values),
        is_coalesced=tensor.is_coalesced(),
        **options,
    )
