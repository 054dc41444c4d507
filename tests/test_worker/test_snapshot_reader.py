"""Workers that want the same bytes ask for them in one request, and each gets only what it lacks."""

import torch

from raytrainer._checkpoint.parts import serialize
from raytrainer._comm.group import Group
from raytrainer._core.state import Alias
from raytrainer._worker.snapshot_reader import SnapshotReader
from raytrainer._worker.snapshots import HeldSnapshot
from support.groups import connected, together

SIZE = 5


def test_each_worker_gets_every_value_and_no_bytes_that_it_has(monkeypatch):
    values = {(f"weight {part}",): torch.rand(100) for part in range(SIZE)}
    tied, frozen = ("tied",), ("weight 3",)
    parts = [
        serialize({key: value} | ({tied: Alias(key)} if key == ("weight 0",) else {}))
        for key, value in values.items()
    ]
    holders, received, swap = [(part + 1) % SIZE for part in range(SIZE)], [0] * SIZE, Group.swap

    def counted_swap(group, outgoing, incoming):
        received[group.rank] += sum(len(buffer) for _, buffer in incoming)
        swap(group, outgoing, incoming)

    def load(group):
        own = holders.index(group.rank)
        live = {(key, None): torch.zeros(100) for key in [*values, tied]}
        if group.rank in (0, 2):
            live[frozen, None].copy_(values[frozen])
        SnapshotReader(HeldSnapshot(1, holders), {own: parts[own]}, group).fetch(list(live), into=live)
        return {key: tensor for (key, _), tensor in live.items()}

    monkeypatch.setattr(Group, "swap", counted_swap)
    for loaded in together(load, connected(SIZE, gloo=True)):
        torch.testing.assert_close(loaded, values | {tied: values["weight 0",]}, rtol=0, atol=0)
    assert received == [count * values[frozen].nbytes for count in (3, 4, 3, 4, 4)]
