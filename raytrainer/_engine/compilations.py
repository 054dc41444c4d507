"""Watches what `torch.compile` compiles in this process. Its private names are used nowhere else."""

import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn


class _CompilationWatch:
    def __init__(self) -> None:
        self._watchers: dict[Callable[[], None], Collection[nn.Module]] = {}
        self._has_compiled_function = False

    @property
    def has_compiled_function(self) -> bool:
        """Whether any compiled code may run outside the calls of the modules given to `watch`."""
        return self._has_compiled_function or not self._is_watching

    def watch(self, compiled: Collection[nn.Module], before_compiling: Callable[[], None]) -> None:
        self._watchers[before_compiling] = compiled
        if not self._is_watching:
            self._has_compiled_function = bool(torch._dynamo.convert_frame.input_codes.seen)
            torch._dynamo.callback_handler.register_start_callback(self._on_compile)

    def unwatch(self, before_compiling: Callable[[], None]) -> None:
        self._watchers.pop(before_compiling, None)

    @property
    def _is_watching(self) -> bool:
        """`torch.compiler.reset` ends the watch."""
        return self._on_compile in torch._dynamo.callback_handler.start_callbacks

    def _on_compile(self, arguments: Any) -> None:
        if arguments.callback_trigger.name != "DYNAMO":
            return
        for prepare in list(self._watchers):
            prepare()
        calls = (
            frame for frame, _ in traceback.walk_stack(None) if frame.f_code is nn.Module.__call__.__code__
        )
        known = {module for modules in self._watchers.values() for module in modules}
        self._has_compiled_function |= not any(frame.f_locals["self"] in known for frame in calls)


compilations = _CompilationWatch()
