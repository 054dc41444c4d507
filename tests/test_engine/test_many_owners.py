"""A small model on many workers has few owners, or every pair of workers would exchange tiny messages."""

from torch import nn

from raytrainer._engine.strategies.owners import Ownable, assign_stripes
from raytrainer._engine.strategies.replicated.weight_shares import share_of_weights


def test_long_rows_do_not_spread_a_small_model_over_all_workers():
    tensors = [Ownable("weight", (180, 784), sliceable=True), Ownable("bias", (180,), sliceable=True)]
    assert {shard.owner for shard in assign_stripes(tensors, 32)} == {0, 1}
    assert {shard.owner for shard in assign_stripes(tensors, 8)} == set(range(8))


def test_as_few_workers_hold_its_weights_in_a_snapshot():
    model = nn.Linear(784, 180)
    assert [rank for rank in range(32) if share_of_weights(model, rank, range(32), ())] == [0, 1]
