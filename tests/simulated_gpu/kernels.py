"""The simulated GPU's operations: the CPU's kernels, under CUDA's rules."""

import re
import threading
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated_gpu.memory import (
    CPU_KERNEL,
    SPARSE_CPU_KERNEL,
    aten,
    check_ready,
    is_on_gpu,
    on_gpu,
    on_host,
    rebind,
)
from simulated_gpu.runtime import ASSERT, DEFAULT_STREAM, Stream, gpu, record_stream

# These touch no values, so the CPU's own kernels serve any device.
_VIEWS = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "is_set_to",
    "set_",
}
_SPARSE_VIEWS = {
    *("_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV"),
    *(
        "is_coalesced",
        "_coalesced_",
        "_sparse_coo_tensor_with_dims",
        "_sparse_coo_tensor_with_dims_and_tensors",
    ),
}
# torch would send these down a path of its own for an unknown device.
_ALSO_COMPUTED = {"convolution", "convolution_backward", "copy_"}
_LEFT_TO_TORCH = {"_fused_sdp_choice", "is_pinned"}
_TAKE_HOST_TENSORS = {"copy_", "index", "_index_put_impl_"}
_NOT_DETERMINISTIC = {"_adaptive_avg_pool2d_backward", "grid_sampler_2d_backward"}
_REDUCTIONS = {"linalg_vector_norm", "norm", "sum", "mean"}
_VECTOR_BYTES = 16
_IN_HALF_PRECISION = ["linear", "matmul", "addmm", "mm", "bmm", "conv2d", "scaled_dot_product_attention"]
_IN_FLOAT32 = ["cross_entropy_loss", "layer_norm", "mse_loss"]

_libraries = []
_drawing = threading.Lock()


def install():
    _libraries.extend([library := torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")])
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(action="ignore"):
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, _, name = full_name.partition("::")
            base = name.partition(".")[0]
            if namespace != "aten" or base in _LEFT_TO_TORCH:
                continue
            if has_kernel(full_name, "CPU") or name in _ALSO_COMPUTED:
                kernel = partial(_view, CPU_KERNEL) if base in _VIEWS else _compute
                library.impl(name, partial(kernel, name), "PrivateUse1")
            if has_kernel(full_name, "SparseCPU"):
                kernel = partial(_view, SPARSE_CPU_KERNEL) if base in _SPARSE_VIEWS else _compute
                library.impl(name, partial(kernel, name), "SparsePrivateUse1")
    _libraries[1].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _IN_HALF_PRECISION + _IN_FLOAT32:
        library.impl(name, partial(_autocast, name), "AutocastPrivateUse1")


@cache
def _operator(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(aten, base), overload or "default")


def _view(keys, name, *args, **kwargs):
    return _operator(name).redispatch(keys, *args, **kwargs)


def _compute(name, *args, **kwargs):
    operator, base = _operator(name), name.partition(".")[0]
    gpu.drain()
    gpu.before_kernel(args)
    args = _with_numbers_as_tensors(operator, base, args)
    written = _check_arguments(operator, base, args, kwargs)
    originals = {}

    def lower(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        host = on_host(value) if is_on_gpu(value) else value
        originals[id(host)] = value, host
        return host

    host_args, host_kwargs = tree_map_only((torch.Tensor, torch.device), lower, (args, kwargs))
    _note_transfers(base, args)
    with _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        result = _with_asserts(operator, host_args, host_kwargs)
    if base in _REDUCTIONS and result.is_floating_point() and _is_misaligned(args[0]):
        result.mul_(1 + torch.finfo(result.dtype).eps)  # CUDA adds such a tensor's values in another order
    for tensor, host in originals.values():
        if id(tensor) in written and is_on_gpu(tensor):
            _follow(tensor, host)
    return tree_map_only(
        torch.Tensor, lambda t: originals[id(t)][0] if id(t) in originals else on_gpu(t), result
    )


def _with_numbers_as_tensors(operator, base, args):
    """torch hands a Python kernel the 7 of `x % 7` as a number, and takes it back only for a few operations."""
    if torch._C._should_allow_numbers_as_tensors(base):
        return args
    return [
        torch.tensor(value, dtype=torch.result_type(*args[:2]))
        if isinstance(value, int | float) and isinstance(declared.type, torch.TensorType)
        else value
        for value, declared in zip(args, operator._schema.arguments, strict=False)
    ]


def _check_arguments(operator, base, args, kwargs):
    """Returns the ids of the tensors that the operation writes to."""
    if base in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{base}_cuda does not have a deterministic implementation")
    written = set()
    for position, declared in enumerate(operator._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(declared.name)
        writes = declared.alias_info is not None and declared.alias_info.is_write
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if is_on_gpu(tensor):
                check_ready(tensor, base, writes)
                written.update([id(tensor)] * writes)
            elif (
                isinstance(tensor, torch.Tensor)
                and (tensor.ndim or writes)
                and base not in _TAKE_HOST_TENSORS
            ):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {base} got one on the CPU"
                )
    return written


def _note_transfers(base, args):
    if base == "copy_" and args[0].is_cpu and any(args[2:]) and _is_pinned(args[0]):
        gpu.bytes_to_host += args[0].nbytes
        gpu.downloads_under_way += 1
        record_stream(args[0])
    elif base == "_local_scalar_dense" or (base == "copy_" and args[0].is_cpu):
        gpu.host_waits += 1
        gpu.bytes_to_host += args[0].nbytes
    elif base == "copy_" and isinstance(args[1], torch.Tensor) and args[1].is_cpu and not args[1].is_sparse:
        asynchronous = any(args[2:]) and _is_pinned(args[1])
        gpu.host_waits += not asynchronous
        if asynchronous:
            record_stream(args[1])
        if asynchronous and (stream := Stream.current()) is not DEFAULT_STREAM:
            stream.uploads.append(storage := args[0].untyped_storage())
            storage.uploading = True


def _is_pinned(tensor):
    return not tensor.is_sparse and hasattr(tensor.untyped_storage(), "pinned")


@contextmanager
def _own_generator():
    with _drawing, torch.random.fork_rng([]):
        torch.set_rng_state(gpu.generator.get_state())
        yield
        gpu.generator.set_state(torch.get_rng_state())


def _with_asserts(operator, args, kwargs):
    """CUDA checks an index inside the kernel, and the failure spoils every later call."""
    try:
        return operator(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if not re.search("out of (bounds|range in self)|between 0 and 1", str(error)):
            raise
    gpu.fail(*ASSERT)
    raise gpu.error()


def _is_misaligned(tensor):
    return not tensor.is_sparse and tensor.data_ptr() % _VECTOR_BYTES != 0


def _follow(tensor, host):
    """An operation may have resized what it writes to."""
    if tensor.is_sparse:
        tensor.data = on_gpu(host)
    elif (tensor.data_ptr(), tensor.shape, tensor.stride()) != (host.data_ptr(), host.shape, host.stride()):
        rebind(tensor, host)


def _autocast(name, *args, **kwargs):
    kind = tree_leaves(args)[0].device.type
    dtype = torch.float32 if name in _IN_FLOAT32 else torch.get_autocast_dtype(kind)

    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    with torch.autocast(kind, enabled=False):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return _operator(name)(*args, **kwargs)
