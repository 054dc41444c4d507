"""A forward pass begins before the weights have returned, and no code sees an old one. Four workers use TCP."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import raytrainer as rt
from raytrainer._engine.strategies.owners import Ownable, assign_stripes
from support.plain import assert_matches_plain, assert_same_run, plain_loop, weights
from support.stripes import ALL_LAYERS, Layers, ever_late, late_names, small_stripes
from support.tasks import table
from support.workers import die

DATA = table(84)  # The checks around steps 1, 2 and 4 read all weights, so only steps 6 and 7 overlap.


@pytest.fixture
def run(fit, pool):
    with small_stripes(pool):
        yield partial(fit, workers=4, epochs=1)


def assert_trains_as_a_plain_loop(run, task, **settings):
    assert_matches_plain(run(task, DATA, **settings), task, plain_loop(task, DATA, epochs=1))


@pytest.mark.parametrize(
    "settings", [{"optimize": "main"}, {}, {"bitwise": True}, {"micro_batch_size": 2}], ids=str
)
def test_every_layer_may_be_late(run, fit, settings):
    assert_trains_as_a_plain_loop(run, Layers, **settings)
    assert ever_late(fit) == ALL_LAYERS


def test_weights_are_sent_in_the_order_of_their_use(run, fit):
    def order(worker):
        exchange = worker.engine.strategy._exchange
        names = (exchange.names[message][-1] for message in exchange._weight_messages)
        return list(dict.fromkeys(name.rpartition(".")[0] for name in names))

    run(Layers, DATA)
    expected = ["inlet", *(f"blocks.{number}" for number in range(Layers.BLOCKS)), "head"]
    assert fit.worker_group.inspect(order) == [expected] * 4


class Routed(Layers):
    """Each worker's rows take another route, and read a block's weight before it is called."""

    def run_blocks(self, hidden, batch):
        result = torch.zeros_like(hidden)
        for route in (batch["id"] // 3 % 5).unique().tolist():
            rows = hidden @ self.blocks[7 - route].weight
            for block in [*self.blocks][route:][:: -1 if route % 2 else 1]:
                rows = block(rows).tanh()
            result = result + rows * (batch["id"] // 3 % 5 == route)[:, None]
        return result


class ReadNatively(Layers):
    """It reads a block before that is called, where torch looks at no tensor's class."""

    def penalty(self, weight):
        return torch.vmap(torch.sin)(weight).mean() + torch.func.grad(lambda w: w.cos().sum())(weight).mean()

    def run_blocks(self, hidden, batch):
        return super().run_blocks(hidden + self.penalty(self.blocks[1].weight), batch)


class KeptInADict(ReadNatively):
    def __init__(self):
        super().__init__()
        self.kept = dict(self.blocks[2].named_parameters())

    def run_blocks(self, hidden, batch):
        return super().run_blocks(hidden + self.penalty(self.kept["weight"]), batch)


class KeptInAnObject(Layers):
    def __init__(self):
        super().__init__()
        self.kept = SimpleNamespace(weight=self.blocks[2].weight)

    def run_blocks(self, hidden, batch):
        return super().run_blocks(hidden @ self.kept.weight, batch)


class Cloned(Layers):
    """It calls blocks with other weights, as meta-learning does."""

    def run_blocks(self, hidden, batch):
        clone = object.__new__(type(self.blocks[1]))
        vars(clone).update(vars(self.blocks[1]))
        clone._parameters = clone._parameters.copy()
        clone._parameters["weight"] = 2 * clone.weight
        hidden = torch.func.functional_call(self.blocks[2], {"bias": -self.blocks[3].bias}, clone(hidden))
        return super().run_blocks(hidden, batch)


class Aliased(Layers):
    def __init__(self):
        super().__init__()
        self.views = [self.blocks[0].weight.detach()]

    def run_blocks(self, hidden, batch):
        return super().run_blocks(hidden @ self.views[0].clone(), batch)


@pytest.mark.parametrize("task", [Routed, ReadNatively, KeptInADict, KeptInAnObject, Cloned, Aliased])
def test_a_weight_is_current_however_it_is_read(run, fit, task):
    assert_trains_as_a_plain_loop(run, task)
    assert "blocks.7" in ever_late(fit)


def test_a_native_read_through_a_hidden_reference_ends_the_run(run):
    class Hidden(KeptInAnObject, ReadNatively):
        def run_blocks(self, hidden, batch):
            return Layers.run_blocks(self, hidden + self.penalty(self.kept.weight), batch)

    with pytest.raises(rt.TaskError, match="nan"):
        run(Hidden, DATA)


class Averaged(Layers):
    """After the update it reads, copies and writes weights, all outside `full_parameters`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(12, 12))

    def run_step(self, step):
        step.minimize(self.compute_loss)
        twin = copy.deepcopy(self.blocks[2])
        assert type(twin.weight) is nn.Parameter
        with torch.no_grad():
            self.average.lerp_(self.blocks[1].weight + twin.weight, 0.3)
            self.blocks[3].weight.data.clamp_(-0.2, 0.2)
        if step.index == 6:
            with step.full_parameters():
                assert {type(each) for each in self.parameters()} == {nn.Parameter}


def test_run_step_validation_and_saves_see_finished_weights(run, fit):
    both = partial(run, Averaged, DATA, table(12, seed=1), validate_every=6, checkpoint_every=6)
    alone = both(workers=0)
    assert_same_run(both(), alone, Averaged)
    assert "blocks.7" in ever_late(fit)


class Encoded(Layers):
    """In eval mode without gradients, torch's encoder gives zeros for padding, but only on its fused path."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(12, 2, 12, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def run_blocks(self, hidden, batch):
        tokens = torch.stack([hidden, -hidden], 1)
        with torch.no_grad():
            padding = torch.tensor([[False, True]] * len(tokens))
            target = self.encoder.eval()(tokens, src_key_padding_mask=padding).sum(1)
        return super().run_blocks(target + self.encoder.train()(tokens).sum(1), batch)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_keeps_its_fused_path(run, fit):
    assert_trains_as_a_plain_loop(run, Encoded)
    assert "encoder.layers.0.linear1" in ever_late(fit)


class CompiledBlocks(Layers):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.compile(backend="eager", fullgraph=True)
        self.head = torch.compile(self.head, backend="eager", fullgraph=True)


class CompiledFunction(Layers):
    def run_blocks(self, hidden, batch):
        return torch.compile(Layers.run_blocks, backend="eager", fullgraph=True)(self, hidden, None)


class CompiledAside(Layers):
    """Its compiled module is not one of the task's, and may be compiled only once."""

    def __init__(self):
        super().__init__()
        self.aside = [torch.compile(self.blocks[0], backend="eager", fullgraph=True)]

    def run_blocks(self, hidden, batch):
        with torch._dynamo.config.patch(recompile_limit=1):
            hidden = hidden + self.aside[0](hidden).tanh()
        for block in self.blocks[1:]:
            hidden = hidden + block(hidden).tanh()
        return hidden


@pytest.mark.parametrize("task", [CompiledBlocks, CompiledFunction, CompiledAside])
def test_compiled_modules_wait_for_their_weights_and_a_compiled_function_gets_all_first(run, fit, task):
    result = run(task, DATA)
    assert_matches_plain(result, Layers, plain_loop(Layers, DATA, epochs=1))
    assert ("blocks.7" in ever_late(fit)) == (task is CompiledBlocks)


def test_a_worker_that_dies_while_weights_are_on_their_way_changes_no_bit(run, fit, tmp_path):
    class Dying(Layers):
        def run_blocks(self, hidden, batch):
            if 78 in batch["id"] and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                die()
            return super().run_blocks(hidden, batch)

    result = run(Dying, DATA, bitwise=True, workers=(3, 4))
    assert len(result.recoveries) == 1
    assert_same_run(result, run(Layers, DATA, bitwise=True, workers=0), Layers, tolerance=0)


def test_master_weights_may_be_late_while_run_step_writes_to_others(run, fit):
    class Clamped(Layers):
        def run_step(self, step):
            step.minimize(self.compute_loss)
            self.blocks[3].weight.data.clamp_(-0.2, 0.2)

    torch.set_default_dtype(torch.float32)
    both = partial(run, Clamped, DATA, precision="bf16", master_weights=True, bitwise=True)
    alone = both(workers=0)
    assert_same_run(both(), alone, Clamped, tolerance=0)
    assert "blocks.7.weight" in fit.worker_group.inspect(late_names)[0]


def test_master_weights_add_many_micro_batches_in_float32(run, fit):
    class Constant(Layers):
        """Each micro-batch adds the same to a gradient. In bfloat16 that sum would stop growing after 256."""

        def compute_loss(self, batch):
            return self.head.weight.float().sum()

        def configure_optimizers(self, total_steps):
            return torch.optim.SGD(self.parameters(), lr=1)

    torch.set_default_dtype(torch.float32)
    settings = {"precision": "bf16", "master_weights": True, "batch_size": 1024, "micro_batch_size": 1}
    for workers in (0, 2):
        trained = weights(Constant, run(Constant, table(1024), workers=workers, **settings).checkpoint)
        torch.testing.assert_close(trained["head.weight"], Constant().head.weight - 1)


@pytest.mark.parametrize("workers", [2, 3, 8, 64])
def test_each_stripe_of_a_decoder_is_divided_evenly(workers):
    block = [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,), (768, 3072), (768,)]
    shapes = [(50257, 768), (1, 1024, 768), *block * 12]
    loads = {}
    for shard in assign_stripes([Ownable(str(n), shape, True) for n, shape in enumerate(shapes)], workers):
        tensor = torch.empty(shapes[int(shard.name)], device="meta")
        loads.setdefault(shard.stripe, [0] * workers)[shard.owner] += shard.of(tensor).numel()
    uneven = [each for each in loads.values() if max(each) > 1.1 * sum(each) / workers]
    assert 8 < len(loads) <= 32
    assert len(uneven) <= 2  # The position embedding can't be cut, and the next stripes make up for it.
