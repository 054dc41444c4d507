"""One round of messages from worker to worker: through shared memory where there is any, and else by gloo."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from raytrainer._engine.boards import Board
from raytrainer._engine.group import Group, Work


class Flat(Protocol):
    dtype: torch.dtype
    numel: int


class Round:
    """All workers call `finish` together. They must talk once more before the board's next round."""

    def __init__(self, group: Group, board: Board | None) -> None:
        self._group, self._board = group, board
        self._works: list[Work] = []
        self._inboxes: list[torch.Tensor] = []
        self._expected: list[tuple[Flat, int, int]] = []
        self._places: dict[str, int] = {}
        if board:
            board.rewind()

    def expect(self, message: Flat, peer: int, tag: int, make_inbox: Callable[[], torch.Tensor]) -> None:
        """Early, since gloo holds a message back until its receiver has asked for it. A board needs no inbox."""
        if self._board:
            self._expected.append((message, peer, tag))
        else:
            self._inboxes.append(make_inbox())
            self._works.append(self._group.receive(self._inboxes[-1], peer, tag))

    def send(self, flat: torch.Tensor, peers: Iterable[int], tag: int) -> None:
        if self._board:
            self._places[str(tag)] = self._board.write(flat)
        else:
            self._works += [self._group.send(flat, peer, tag) for peer in peers]

    def finish(self) -> list[torch.Tensor]:
        """What was expected, in order: each one's inbox, or a view of the board that lasts until the next talk."""
        if not self._board:
            self._group.wait(self._works)
            return self._inboxes
        places = self._group.share(self._places)
        return [
            self._board.read(peer, places[peer][str(tag)], message.dtype, message.numel)
            for message, peer, tag in self._expected
        ]
