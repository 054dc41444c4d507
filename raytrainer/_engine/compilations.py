"""Watches what `torch.compile` compiles in this process. Its private names are used nowhere else."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from raytrainer._engine.names import is_compiled


class _CompilationWatch:
    def __init__(self) -> None:
        self.before_compiling: set[Callable[[], None]] = set()
        self._has_compiled_function = False

    def has_compiled_only_modules(self) -> bool:
        """Whether all compiled code runs within calls of compiled modules. The first call starts the watch."""
        handler = torch._dynamo.callback_handler
        if self._on_compile not in handler.start_callbacks:  # `torch.compiler.reset` also removes it.
            self._has_compiled_function = bool(torch._dynamo.convert_frame.input_codes.seen)
            handler.register_start_callback(self._on_compile)
        return not self._has_compiled_function

    def _on_compile(self, arguments: Any) -> None:
        if arguments.callback_trigger.name != "DYNAMO":
            return
        for prepare in list(self.before_compiling):
            prepare()
        calls = (
            frame for frame, _ in traceback.walk_stack(None) if frame.f_code is nn.Module.__call__.__code__
        )
        self._has_compiled_function |= not any(is_compiled(frame.f_locals["self"]) for frame in calls)


compilations = _CompilationWatch()
