"""One round of messages from worker to worker: through shared memory where there is any, and else by gloo."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from raytrainer._comm.group import Group, Work
from raytrainer._comm.shared_memory import SharedMemoryBuffer


class Flat(Protocol):
    dtype: torch.dtype
    numel: int


class Round:
    """All workers call `finish` together. They must exchange another message before the shared memory is reused."""

    def __init__(self, group: Group, shared: SharedMemoryBuffer | None) -> None:
        self._group, self._shared = group, shared
        self._works: list[Work] = []
        self._inboxes: list[torch.Tensor] = []
        self._expected: list[tuple[Flat, int, int]] = []
        self._offsets: dict[str, int] = {}
        if shared:
            shared.rewind()

    def expect(self, message: Flat, peer: int, tag: int, make_inbox: Callable[[], torch.Tensor]) -> None:
        """Call this early, since gloo holds a message back until its receiver has asked for it."""
        if self._shared:
            self._expected.append((message, peer, tag))
        else:
            self._inboxes.append(make_inbox())
            self._works.append(self._group.receive(self._inboxes[-1], peer, tag))

    def send(self, flat: torch.Tensor, peers: Iterable[int], tag: int) -> None:
        if self._shared:
            self._offsets[str(tag)] = self._shared.write(flat)
        else:
            self._works += [self._group.send(flat, peer, tag) for peer in peers]

    def finish(self) -> list[torch.Tensor]:
        """Return the expected messages in order. Views of shared memory are valid until the next exchange."""
        if not self._shared:
            self._group.wait(self._works)
            return self._inboxes
        offsets = self._group.share(self._offsets)
        return [
            self._shared.read(peer, offsets[peer][str(tag)], message.dtype, message.numel)
            for message, peer, tag in self._expected
        ]
