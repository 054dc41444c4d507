"""Messages arrive whole by every route. A worker waits as long as a live peer needs, and no longer."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from raytrainer._comm import backends, buckets, reducers
from raytrainer._comm.group import Group, Rendezvous
from raytrainer._core.background import in_background
from raytrainer._core.errors import PeerLostError
from raytrainer._engine.strategies.owners import Ownable, assign_stripes
from raytrainer._engine.strategies.replicated.exchange import Exchange
from support.plain import assert_matches_plain, assert_same_run, plain_loop
from support.processes import wait_until
from support.tasks import Mlp, Noisy, sgd, table
from support.workers import LOOPBACK

MESSAGES = {
    "send": lambda group, tensor: group.receive(tensor, 0, 1) if group.rank else group.send(tensor, 1, 1),
    "broadcast": lambda group, tensor: group.broadcast(tensor, 0),
}
BYTES = 1 << 28  # far more than the sockets' buffers hold


def connect(port, rank, group=None):
    group = group or Group(rank, 2)
    group.connect(Rendezvous(LOOPBACK, port, 0, rank, 2), LOOPBACK)
    return group


def pair():
    store = backends.serve_store(LOOPBACK)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(connect, [store.port] * 2, range(2)))


def test_a_slow_peer_is_waited_for_past_the_timeout_of_connecting(monkeypatch):
    monkeypatch.setattr(backends, "CONNECT_TIMEOUT", timedelta(seconds=3))
    quick, slow = pair()
    waiting = in_background(lambda: quick.share("quick"))
    with pytest.raises(TimeoutError):
        waiting.result(4)
    assert slow.share("slow") == waiting.result(60) == ["quick", "slow"]


def test_closing_frees_a_worker_whose_peer_never_connects():
    store, group = backends.serve_store(LOOPBACK), Group(0, 2)
    keys, connecting = store.num_keys(), in_background(lambda: connect(store.port, 0, group))
    wait_until(lambda: store.num_keys() > keys, "its address to be published")
    group.close()
    with pytest.raises(PeerLostError, match="the group was closed"):
        connecting.result(30)


def ask_and_freeze(port, kind):
    group = connect(port, 1)
    written = psutil.Process().io_counters().write_chars
    _work = MESSAGES[kind](group, torch.empty(BYTES, dtype=torch.uint8))
    # A collective asks for its message on another thread.
    wait_until(lambda: psutil.Process().io_counters().write_chars > written, "the request to be sent", 30)
    group.share("asked")
    os.kill(os.getpid(), signal.SIGSTOP)


def bytes_unsent():
    sockets = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    return max(int(columns[4].partition(":")[0], 16) for columns in sockets)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("kind", MESSAGES)
def test_closing_frees_a_worker_whose_peer_died_half_way_through_a_message(kind):
    def wait():
        with pytest.raises(PeerLostError):
            groups[0].wait([MESSAGES[kind](groups[0], torch.empty(BYTES, dtype=torch.uint8))])

    store = backends.serve_store(LOOPBACK)
    peer = multiprocessing.get_context("spawn").Process(target=ask_and_freeze, args=(store.port, kind))
    peer.start()
    try:
        groups = [connect(store.port, 0)]
        groups[0].share("asked")
        os.waitid(os.P_PID, peer.pid, os.WSTOPPED)
        waiting = in_background(wait)
        wait_until(lambda: bytes_unsent() > 1 << 16, "the message to get stuck", 30)
    finally:
        peer.kill()
        peer.join()
    groups[0].close()
    waiting.result(30)
    with pytest.raises(PeerLostError):
        groups[0].share("too late")
    gone = weakref.ref(groups.pop())
    in_background(gc.collect).result(30)  # gloo's destructor would wait for the message
    assert gone() is None


def test_a_group_keeps_no_finished_message_and_leaves_no_thread():
    before, groups = set(threading.enumerate()), pair()
    sent, inbox = np.arange(9, dtype=np.uint8), np.zeros(9, np.uint8)
    sending = in_background(lambda: groups[1].swap([(0, sent.data)], []))
    groups[0].swap([], [(1, inbox.data)])
    sending.result(60)
    assert inbox.tolist() == sent.tolist()
    kept, inbox = weakref.ref(inbox), None
    assert kept() is None
    groups.clear()
    assert wait_until(lambda: set(threading.enumerate()) <= before, "the groups' threads to end")


@pytest.mark.parametrize("optimize", ["main", "sharded"])
@pytest.mark.parametrize("workers", [3, 4])
def test_tensors_large_enough_to_travel_alone_match_too(fit, workers, optimize):
    task = partial(Mlp, sgd, width=50_000)
    result = fit(task, table(24), workers=workers, optimize=optimize, clip_grad_norm=0.1)
    assert fit.worker_group.inspect(lambda w: bool(w.engine.group.shared_weights)) == [workers == 3] * workers
    assert_matches_plain(result, task, plain_loop(task, table(24), clip=0.1))


@pytest.mark.parametrize("batch_size", [6, 15])
def test_a_backward_pass_over_tcp_frees_its_gradients_as_it_sends_them(fit, pool, batch_size):
    """With a window of one bucket, and with idle workers or uneven shares."""

    class Deep(Mlp):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(5, 300), *(nn.Linear(300, 300, bias=False) for _ in range(8)))
            self.net.append(nn.Linear(300, 3, bias=False))

    def set_window(size):
        pool.ask(dict.fromkeys(range(4), lambda _: setattr(reducers, "_MAX_BYTES_IN_FLIGHT", size)))

    def gradients_alive_at_the_end_of_backward(worker):
        net, strategy, storages = worker.engine.task.net, worker.engine.strategy, []
        for layer in net[1:-1]:
            layer.weight.register_post_accumulate_grad_hook(
                lambda p: storages.append(weakref.ref(p.grad.untyped_storage()))
            )
        optimizers, shares = list(worker.engine.optimizers.values()), [range(n, n + 1) for n in range(4)]
        with strategy.reduce(optimizers, shares) as reduction:
            reduction.backward(net(torch.ones(1, 5)).sum(), worker.engine.group.rank)
            alive = sum(storage() is not None for storage in storages)
            reduction.finish()
        return len(storages), alive

    usual = reducers._MAX_BYTES_IN_FLIGHT
    set_window(0)
    try:
        result = fit(Deep, table(30), workers=4, batch_size=batch_size, clip_grad_norm=0.1)
        assert all(
            made == 8 and alive <= 1
            for made, alive in fit.worker_group.inspect(gradients_alive_at_the_end_of_backward)
        )
    finally:
        set_window(usual)
    assert_matches_plain(result, Deep, plain_loop(Deep, table(30), batch_size=batch_size, clip=0.1))


@pytest.mark.parametrize("optimize", ["main", "sharded"])
def test_the_collectives_that_nccl_and_large_groups_use_match_over_gloo(fit, pool, optimize):
    def set_limits(peers, size):
        def apply(_):
            buckets._MAX_DIRECT_PEERS_PER_OWNER, buckets._ALWAYS_DIRECT_BELOW_BYTES = peers, size

        pool.ask(dict.fromkeys(range(4), apply))

    usual = buckets._MAX_DIRECT_PEERS_PER_OWNER, buckets._ALWAYS_DIRECT_BELOW_BYTES
    expected = fit(Noisy, table(), table(20, seed=1), workers=3)
    set_limits(0, 0)
    try:
        result = fit(Noisy, table(), table(20, seed=1), workers=4, optimize=optimize)
        direct = fit.worker_group.inspect(
            lambda w: buckets.goes_direct(
                w.engine.group, w.engine.strategy._exchange.buckets, w.engine.group.shared_gradients
            )
        )
    finally:
        set_limits(*usual)
    assert direct == [False] * 4
    assert_same_run(result, expected, Noisy)


def test_messages_grow_with_bytes_and_not_with_tensors():
    def count(tensors, size):
        parameters = {str(n): nn.Parameter(torch.empty(size // 16, 16)) for n in range(tensors)}
        shards = assign_stripes([Ownable(name, each.shape, True) for name, each in parameters.items()], 2)
        return len(Exchange(Group(0, 2), parameters, shards, sparse=()).messages)

    assert count(500, 256) == count(50, 2560) == 2
    assert count(500, 2560) == count(5000, 256) > 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_only_gloos_network_thread_is_scheduled_as_a_batch_job():
    before, _groups = set(os.listdir("/proc/self/task")), pair()
    new = set(os.listdir("/proc/self/task")) - before
    names = {}
    for thread in new:
        with suppress(OSError):  # The threads that connected may be ending.
            names[Path(f"/proc/self/task/{thread}/comm").read_text().strip()] = os.sched_getscheduler(
                int(thread)
            )
    assert [name for name, policy in names.items() if policy == os.SCHED_BATCH] == ["gloo_tcp_loop"]
