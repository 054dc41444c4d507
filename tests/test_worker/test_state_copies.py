"""How much memory snapshots and saves take, what they move, and what happens when they don't fit."""

import math
import tracemalloc
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from raytrainer._comm.group import Group
from raytrainer._core.errors import PeerLostError
from raytrainer._core.storage import Location
from raytrainer._worker import host_memory
from raytrainer._worker.state_copies import StateCopies
from raytrainer._worker.worker import Worker
from support.plain import assert_same_run
from support.pool import Fault, PoolWorkerGroup
from support.tasks import Noisy, Wide, table
from support.workers import die

pytestmark = pytest.mark.usefixtures("eager_snapshots")


@contextmanager
def patched(pool, numbers, owner, name, wrap):
    """Replaces an attribute in these worker processes. They are started anew afterwards."""
    pool.ask(dict.fromkeys(numbers, lambda _: setattr(owner, name, wrap(getattr(owner, name)))))
    try:
        yield
    finally:
        for number in numbers:
            pool.replace(number)


@pytest.fixture
def measure_loading(monkeypatch):
    """Has `measure(load)` run around each worker's `load_snapshot`, and returns the list of its results."""

    def install(measure):
        each, results = PoolWorkerGroup.each, []

        def measuring(group, method, *args):
            if method is not Worker.load_snapshot:
                return each(group, method, *args)
            return results.extend(each(group, lambda worker: measure(lambda: worker.load_snapshot(*args))))

        monkeypatch.setattr(PoolWorkerGroup, "each", measuring)
        return results

    return install


@pytest.mark.parametrize(("workers", "optimize"), [(2, "sharded"), (4, "sharded"), (4, "main")])
def test_snapshots_and_saves_hold_at_most_three_copies_of_the_state(fit, pool, workers, optimize):
    """tracemalloc sees the NumPy arrays that hold the copies, and none of torch's tensors."""

    def peak(_):
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    train = partial(fit, Wide, table(), workers=workers, optimize=optimize)
    train(steps=1)  # so that imports aren't counted
    pool.ask(dict.fromkeys(range(workers), lambda _: tracemalloc.start()))
    train(steps=5, checkpoint_every=100 if optimize == "main" else 3)
    copies = sum(fit.worker_group.inspect(peak)) / (Wide.WEIGHTS + Wide.MOMENTS)
    # In main mode rank 0 peaks during a save, and its backup during a snapshot. The sum counts both.
    assert 2.9 < copies < (3.8 if optimize == "main" else 3.25)


def test_no_worker_gathers_the_optimizer_state_or_copies_the_weights_in_a_resize(fit, measure_loading):
    def peak_of(load):
        tracemalloc.start()
        load()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    peaks = measure_loading(peak_of)
    fit(Wide, table(), workers=(1, 4), faults=[Fault(7, "drain", (0,))])
    assert len(peaks) == 3
    assert Wide.MOMENTS / 4 < max(peaks) < Wide.MOMENTS / 2


@pytest.mark.parametrize(("kind", "frozen"), [("drain", False), ("kill", True)])
def test_weights_that_a_survivor_already_has_are_not_sent(fit, measure_loading, kind, frozen):
    class Stateless(Wide):
        def configure_optimizers(self, total_steps):
            self.embedding.requires_grad_(not frozen)
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def bytes_received(load):
        swap, sizes = Group.swap, []
        Group.swap = lambda group, out, incoming: (
            sizes.extend(len(b) for _, b in incoming),
            swap(group, out, incoming),
        )
        load()
        Group.swap = swap
        return sum(sizes)

    received = measure_loading(bytes_received)
    train = partial(fit, Stateless, table(), bitwise=True)
    result = train(workers=(1, 4), faults=[Fault(7, kind, (0,))])
    assert len(received) == 3
    assert max(received) < Wide.WEIGHTS / 100
    assert_same_run(result, train(), Stateless, tolerance=0)


@pytest.mark.parametrize(("method", "step"), [("_swap_backups", 2), ("keep_only", 3)])
def test_a_worker_that_dies_while_a_snapshot_is_replaced_leaves_one_whole(fit, pool, method, step):
    """It dies before the third snapshot's backups are sent, or just after."""

    def dying(original):
        calls = []
        return lambda *args: die() if calls.append(1) or len(calls) == 3 else original(*args)

    train = partial(fit, Noisy, table(), bitwise=True, checkpoint_every=100)
    with patched(pool, [1], StateCopies, method, dying):
        result = train(workers=(1, 3))
    assert [each.step for each in result.recoveries] == [step]
    assert_same_run(result, train(), Noisy, tolerance=0)


@pytest.mark.parametrize("optimize", ["main", "sharded"])
def test_without_room_for_copies_the_run_warns_once_and_goes_on(fit, pool, caplog, optimize):
    """One node's lack of memory is simulated. A drain then goes through storage, and a kill back to there."""
    train = partial(fit, Noisy, table(), bitwise=True, checkpoint_every=100)
    with patched(pool, [3], host_memory, "spare_bytes", lambda _: lambda: 0):
        faults = [Fault(6, "drain", (0,)), Fault(15, "kill", (0,))]
        result = train(workers=(1, 4), optimize=optimize, faults=faults)
    drained, killed = result.recoveries
    assert (drained.steps_replayed, killed.step) == (0, drained.step)
    assert killed.steps_replayed > 0
    assert caplog.text.count("too little free memory") == 1
    assert_same_run(result, train(), Noisy, tolerance=0)


@pytest.mark.parametrize(("snapshots", "spare"), [(True, 0), (False, math.inf)])
def test_a_save_makes_no_copy_without_room_or_without_snapshots(fit, monkeypatch, caplog, snapshots, spare):
    expected = fit(Wide, table(), steps=2)
    monkeypatch.setattr(host_memory, "spare_bytes", lambda: spare)
    tracemalloc.start()
    result = fit(Wide, table(), steps=2, snapshots=snapshots)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < Wide.WEIGHTS / 2
    assert ("too little free memory" in caplog.text) == snapshots
    assert_same_run(result, expected, Wide, tolerance=0)


@pytest.mark.parametrize("root", ["{}", "memory://{}"])
def test_a_save_of_the_live_state_ends_when_the_group_is_closed(fit, tmp_path, root):
    def save_after_leaving(worker):
        worker.leave()
        worker.begin_save(Location.parse(root.format(tmp_path)), None)

    fit(Noisy, table(), steps=1, workers=1, snapshots=False)
    with pytest.raises(PeerLostError):
        fit.worker_group.inspect(save_after_leaving)
