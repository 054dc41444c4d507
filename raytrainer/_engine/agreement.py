"""The small messages by which all workers come to the same decisions in a step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from raytrainer._comm.group import Group
from raytrainer._engine import losses
from raytrainer._engine.buffers import Buffers
from raytrainer._engine.losses import Scalar
from raytrainer._engine.strategies.base import Reduced

_NORM_BLOCK = 4096


@dataclass(frozen=True)
class Agreement:
    """What the forward and backward passes found, over all workers."""

    scalars: list[tuple[int, dict[str, float]]]
    """Each micro-batch's index and loss terms."""
    grad_norm: float
    used: set[str]
    """The parameters that got a gradient on any worker."""
    changed_buffers: dict[str, Any]
    overflowed_buffers: list[str]
    written: set[str]
    """The parameters and the extra state that a forward pass wrote to."""
    halt: bool


def agree(
    group: Group,
    reduced: Reduced,
    scalars: Mapping[int, Mapping[str, Scalar]],
    buffers: Buffers,
    written: Sequence[str],
    wants_halt: Callable[[], bool],
) -> Agreement:
    """Combine the workers' findings, with one wait for the device and one round of messages."""
    norms = [_norm(gradient) for gradient in reduced.gradients.values()]
    changes, overflows = buffers.changes(), buffers.overflows()
    terms = [value for micro_batch in scalars.values() for value in micro_batch.values()]
    with group.awaiting_peers():  # This is the only place where the host waits for NCCL's messages.
        floats = iter(losses.to_floats([*norms, *changes.values(), *overflows, *terms]))
    messages = group.share(
        {
            "norms": [next(floats) for _ in norms],
            "buffers": {name: buffers.kept_layout(name) for name in changes if next(floats)},
            "overflowed": buffers.overflowed_names() if sum(next(floats) for _ in overflows) else [],
            "scalars": [(index, {term: next(floats) for term in each}) for index, each in scalars.items()],
            "unused": [at for at, name in enumerate(reduced.trainable) if name not in reduced.used],
            "written": written,
            "halt": wants_halt(),
        }
    )

    def joined(field: str) -> list[Any]:
        return [item for message in messages for item in message[field]]

    unused = set.intersection(*(set(message["unused"]) for message in messages))
    return Agreement(
        scalars=joined("scalars"),
        grad_norm=math.sqrt(losses.exact_sum([norm * norm for norm in joined("norms")])),
        used={name for at, name in enumerate(reduced.trainable) if at not in unused},
        changed_buffers={name: layout for message in messages for name, layout in message["buffers"].items()},
        overflowed_buffers=joined("overflowed"),
        written=set(joined("written")),
        halt=any(message["halt"] for message in messages),
    )


def _norm(gradient: torch.Tensor) -> torch.Tensor:
    """Sums in blocks. One float32 sum over 4M values is off by 1e-4, and the error depends on the slicing."""
    flat = (gradient.coalesce().values() if gradient.is_sparse else gradient).reshape(-1)
    wide = torch.promote_types(flat.dtype, torch.float32)
    if len(flat) <= 16 * _NORM_BLOCK:
        return torch.linalg.vector_norm(flat, dtype=wide)
    cut = len(flat) - len(flat) % _NORM_BLOCK
    blocks = torch.linalg.vector_norm(flat[:cut].view(-1, _NORM_BLOCK), dim=1, dtype=wide)
    return torch.linalg.vector_norm(torch.cat([blocks, flat[cut:].abs().to(blocks.dtype)]))
