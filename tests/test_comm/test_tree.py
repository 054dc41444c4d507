"""Small messages reach every worker in few hops, at any size, and no wait outlasts a lost worker."""

import json
import math
import socket
import threading

import pytest
from torch.distributed import HashStore

from raytrainer._comm import backends, tree
from raytrainer._comm.tree import Tree, neighbors_of
from raytrainer._core.background import in_background
from raytrainer._core.errors import PeerLostError
from support.groups import connected, together
from support.workers import LOOPBACK

HOPS = {1: 0, 2: 1, 3: 2, 5: 3, 9: 3, 17: 3, 19: 4, 33: 5}


@pytest.mark.parametrize("size", HOPS)
def test_every_rank_gets_every_value_in_rank_order(size):
    values = [{"rank": rank, "third": rank / 3, "text": "],[" * rank} for rank in range(size)]
    # The last is empty, and the others exceed what a socket buffers unread.
    payloads = [
        bytes([rank]) * (8_000_000 // size**2) * (rank < size - 1 or size == 2) for rank in range(size)
    ]

    def talk(group):
        assert group.share(values[group.rank]) == values
        assert group.share_bytes(payloads[group.rank]) == payloads
        return group.merge([group.rank], lambda lists: [rank for each in lists for rank in each])

    assert together(talk, connected(size)) == [list(range(size))] * size


@pytest.mark.parametrize(("size", "hops"), HOPS.items())
def test_a_share_takes_few_hops_and_two_messages_a_worker(size, hops, monkeypatch):
    """Each message carries the length of the longest chain of messages that led to it."""
    here, sent = threading.local(), []
    send, receive = tree._Link.send, tree._Link.receive

    def send_with_count(link, message):
        sent.append(message)
        send(link, bytes([here.hops + 1]) + message)

    def receive_with_count(link):
        message = receive(link)
        here.hops = max(here.hops, message[0])
        return message[1:]

    def talk(group):
        here.hops = 0
        assert group.share(group.rank) == list(range(size))
        return here.hops

    monkeypatch.setattr(tree._Link, "send", send_with_count)
    monkeypatch.setattr(tree._Link, "receive", receive_with_count)
    assert max(together(talk, connected(size))) == hops
    assert len(sent) == 2 * (size - 1)


@pytest.mark.parametrize("size", [2, 3, 146, 147, 256, 1024, 1171])
def test_the_depth_grows_with_the_logarithm_and_no_worker_has_many_neighbors(size):
    places = [neighbors_of(rank, size) for rank in range(size)]

    def below(rank):
        return [rank, *(each for child in places[rank].children for each in below(child))]

    def depth(rank):
        return 0 if places[rank].is_root else 1 + depth(places[rank].parent)

    assert below(0) + below(places[0].parent) == list(range(size))
    assert all(places[child].parent == rank for rank in range(size) for child in places[rank].children)
    assert max(map(depth, range(size))) <= math.ceil(math.log(size / 2, 8))
    assert max(len(place.children) for place in places) <= 8


@pytest.mark.parametrize("how", ["closes", "dies"])
@pytest.mark.parametrize(("size", "lost"), [(2, 0), (2, 1), (5, 1), (33, 0), (33, 17), (33, 32)])
def test_losing_any_worker_ends_every_wait(size, lost, how):
    groups = connected(size)
    victim = groups.pop(lost)
    waits = [in_background(lambda group=group: group.share("waiting")) for group in groups]
    if how == "closes":
        victim.close()
    del victim  # As when a process ends, its sockets are closed.
    assert all(isinstance(wait.exception(60), PeerLostError) for wait in waits)


@pytest.mark.parametrize("rank", [0, 1, 2, 4])
def test_closing_ends_a_workers_own_wait_for_silent_peers(rank):
    groups = connected(5)
    waiting = in_background(lambda: groups[rank].share_bytes(bytes(1 << 24)))
    groups[rank].close()
    assert isinstance(waiting.exception(60), PeerLostError)


def test_small_messages_have_connections_of_their_own():
    groups = connected(2, gloo=True)
    backends.break_gloo(groups[0]._gloo, [1])
    assert together(lambda group: group.share(group.rank), groups) == [[0, 1]] * 2


def test_a_caller_that_is_no_worker_is_hung_up_on():
    store, trees = HashStore(), [Tree(0, 2), Tree(1, 2)]
    answering = in_background(lambda: trees[0].connect(store, LOOPBACK))
    host, port, _ = json.loads(store.get("tree/0"))
    with socket.create_connection((host, port), 60) as stray:
        stray.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert stray.recv(1) == b""
    trees[1].connect(store, LOOPBACK)
    answering.result(60)
    assert together(lambda each: each.all_reduce(b"x", b"".join), trees) == [b"xx"] * 2


def test_it_listens_on_the_interface_that_gloo_was_given(monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert backends.address_for_peers("127.0.0.3") == "127.0.0.3"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", f"{loopback},other")
    assert backends.address_for_peers("127.0.0.3") == LOOPBACK
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    with pytest.raises(OSError, match="GLOO_SOCKET_IFNAME is 'missing0'"):
        backends.address_for_peers("127.0.0.3")
