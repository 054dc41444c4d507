"""A task's tensors by the names that they have without `torch.compile` or a checkpointing wrapper.

Those change how fast a task runs and not what it holds, so its checkpoints open with and without them.
Their private attribute names are used nowhere else.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

T = TypeVar("T")

_COMPILED = "_orig_mod"
_WRAPPERS = (_COMPILED, "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def by_plain_name(values: Mapping[str, T]) -> dict[str, T]:
    return {plain_name(name): value for name, value in values.items()}


def parameters_of(task: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in task.named_parameters()}


def weights_of(task: nn.Module, keep_vars: bool = False) -> dict[str, Any]:
    return by_plain_name(task.state_dict(keep_vars=keep_vars))


def never_compiled(function: T) -> T:
    reason = "A sharded weight is gathered here. Compile each block by itself, or without fullgraph."
    return torch.compiler.disable(function, reason=reason)


def is_compiled(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None or _COMPILED in dict(
        module.named_children()
    )


def around_calls(
    module: nn.Module, before: Callable[[], None], after: Callable[[], None]
) -> Callable[[], None]:
    """Run two functions around each call of a module, outside its own compiled code. Returns what undoes that."""
    compiled, undo = getattr(module, "_compiled_call_impl", None), ExitStack()
    # A scripted module takes no hooks, and with any, torch's encoder layer would leave its fused path.
    if compiled is None and not isinstance(module, torch.jit.ScriptModule | nn.TransformerEncoderLayer):
        undo.enter_context(module.register_forward_pre_hook(lambda *_: before(), prepend=True))
        undo.enter_context(module.register_forward_hook(lambda *_: after(), always_call=True))
        return undo.close

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            before()
            return (compiled or module._call_impl)(*args, **kwargs)
        finally:
            after()

    vars(module)["_compiled_call_impl"] = call
    return lambda: vars(module).update(_compiled_call_impl=compiled)


def before_next_call(module: nn.Module, before: Callable[[], None]) -> Callable[[], None]:
    """Run a function once, ahead of a compiled module's next call. Returns what cancels that."""
    compiled = getattr(module, "_compiled_call_impl", None)

    def cancel() -> None:
        if vars(module).get("_compiled_call_impl") is call:
            vars(module)["_compiled_call_impl"] = compiled

    def call(*args: Any, **kwargs: Any) -> Any:
        cancel()
        before()
        return (compiled or module._call_impl)(*args, **kwargs)

    vars(module)["_compiled_call_impl"] = call
    return cancel


def uncompiled_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules that can take a hook without being compiled anew."""
    if getattr(module, "_compiled_call_impl", None) is None:
        yield path, module
        for name, child in module.named_children():
            if name != _COMPILED:
                yield from uncompiled_modules(child, f"{path}.{name}".lstrip("."))
