"""One round of messages from worker to worker: through shared memory where there is any, and else by gloo."""

from collections.abc import Iterable

import torch

from raytrainer._engine.boards import Board
from raytrainer._engine.group import Group, Work


class Round:
    """All workers call `finish` together. They must talk once more before the board's next round."""

    def __init__(self, group: Group, board: Board | None) -> None:
        self._group, self._board = group, board
        self._expected: list[tuple[int, int, torch.Tensor]] = []
        self._works: list[Work] = []
        self._places: dict[str, int] = {}
        if board:
            board.rewind()

    def expect(self, inbox: torch.Tensor, peer: int, tag: int) -> None:
        """Early, since gloo holds a message back until its receiver has asked for it."""
        self._expected.append((peer, tag, inbox))
        if not self._board:
            self._works.append(self._group.receive(inbox, peer, tag))

    def send(self, flat: torch.Tensor, peers: Iterable[int], tag: int) -> None:
        if self._board:
            self._places[str(tag)] = self._board.write(flat)
        else:
            self._works += [self._group.send(flat, peer, tag) for peer in peers]

    def finish(self) -> list[torch.Tensor]:
        """What was expected, in order: each one's inbox, or a view of the board that lasts until the next talk."""
        if not self._board:
            self._group.wait(self._works)
            return [inbox for *_, inbox in self._expected]
        places = self._group.share(self._places)
        return [
            self._board.read(peer, places[peer][str(tag)], like=inbox) for peer, tag, inbox in self._expected
        ]
