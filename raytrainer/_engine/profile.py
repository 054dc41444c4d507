"""Times a few steps layer by layer, with torch's profiler."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raytrainer._core.device import is_gpu
from raytrainer._engine.names import uncompiled_modules

_LABEL = "layer: "
_BACKWARD = "autograd::engine::evaluate_function"


@dataclass
class Profile:
    layers: list[tuple[str, float, float]] = field(default_factory=list)
    """Each layer's name, and its forward and backward milliseconds over all the profiled steps."""
    trace: bytes = b""
    """In Chrome's trace format."""


@contextmanager
def profiling(task: nn.Module, device: torch.device) -> Iterator[Profile]:
    """Backward hooks would change what in-place layers may do, so backward time is traced to its forward op."""
    profile, ranges = Profile(), list[Any]()

    def enter(label: str, *_: Any) -> None:
        ranges.append(torch.profiler.record_function(label).__enter__())

    def leave(*_: Any) -> None:
        ranges.pop().__exit__(None, None, None)

    hooks = []
    names = {module: name for name, module in uncompiled_modules(task)}  # A shared layer counts once.
    for module, name in names.items():
        if name and not isinstance(module, torch.jit.ScriptModule):
            hooks.append(
                module.register_forward_pre_hook(partial(enter, f"{_LABEL}{name} ({type(module).__name__})"))
            )
            hooks.append(module.register_forward_hook(leave, always_call=True))
    try:
        with torch.profiler.profile(acc_events=True) as profiler:
            yield profile
    finally:
        for hook in hooks:
            hook.remove()
    profile.layers = _by_layer(profiler.events(), "device_time_total" if is_gpu(device) else "cpu_time_total")
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        profile.trace = Path(folder, "trace.json").read_bytes()


def _by_layer(events: Any, clock: str) -> list[tuple[str, float, float]]:
    """A layer's time includes its children's."""
    forward, backward = defaultdict[str, float](float), defaultdict[str, float](float)
    makers: dict[int, list[str]] = {}
    for event in sorted(events, key=lambda each: each.time_range.start):
        around = list(_ancestors(event))
        if event.name.startswith(_BACKWARD):
            for layer in makers.get(event.sequence_nr, []):
                backward[layer] += getattr(event, clock) / 1000
        elif any(name.startswith(_BACKWARD) for name in around):
            continue
        elif event.name.startswith(_LABEL) and event.device_type == torch.autograd.DeviceType.CPU:
            forward[event.name.removeprefix(_LABEL)] += getattr(event, clock) / 1000
        elif event.sequence_nr >= 0:
            makers[event.sequence_nr] = [
                name.removeprefix(_LABEL) for name in around if name.startswith(_LABEL)
            ]
    return [(layer, milliseconds, backward[layer]) for layer, milliseconds in forward.items()]


def _ancestors(event: Any) -> Iterator[str]:
    while event := event.cpu_parent:
        yield event.name
