"""One round of messages from worker to worker: through shared memory where there is any, and else by gloo."""

from collections.abc import Iterable, Iterator

import torch

from raytrainer._engine.boards import Board
from raytrainer._engine.group import Group, Work


class Round:
    """All workers go through `arrivals` together. They must talk once more before the board's next round."""

    def __init__(self, group: Group, board: Board | None) -> None:
        self._group, self._board = group, board
        self._expected: list[tuple[int, int, torch.Tensor]] = []
        self._receiving: list[Work] = []
        self._sending: list[Work] = []
        self._places: dict[str, int] = {}
        if board:
            board.rewind()

    def expect(self, inbox: torch.Tensor, peer: int, tag: int) -> None:
        """Early, since gloo holds a message back until its receiver has asked for it."""
        self._expected.append((peer, tag, inbox))
        if not self._board:
            self._receiving.append(self._group.receive(inbox, peer, tag))

    def send(self, flat: torch.Tensor, peers: Iterable[int], tag: int) -> None:
        if self._board:
            self._places[str(tag)] = self._board.write(flat)
        else:
            self._sending += [self._group.send(flat, peer, tag) for peer in peers]

    def arrivals(self) -> Iterator[torch.Tensor]:
        """In the order in which they were expected: each one's inbox, or a view that lasts until the next talk."""
        if self._board:
            places = self._group.share(self._places)
            for peer, tag, inbox in self._expected:
                yield self._board.read(peer, places[peer][str(tag)], like=inbox)
        else:
            for work, (_, _, inbox) in zip(self._receiving, self._expected, strict=True):
                self._group.wait([work])
                yield inbox
            self._group.wait(self._sending)
