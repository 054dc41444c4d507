"""Groups of any size, whose members are threads of the test's own process."""

from concurrent.futures import ThreadPoolExecutor

from torch.distributed import HashStore

from raytrainer._comm import backends
from raytrainer._comm.group import Group, Rendezvous
from support.workers import LOOPBACK


def together(work, members):
    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(work, members))


def connected(size, *, gloo=False):
    """Without `gloo`, which connects every pair, they can exchange only small messages."""
    groups = [Group(rank, size) for rank in range(size)]
    if gloo:
        store = backends.serve_store(LOOPBACK)
        together(
            lambda each: each.connect(Rendezvous(LOOPBACK, store.port, 0, each.rank, size), LOOPBACK), groups
        )
    elif size > 1:
        store = HashStore()
        together(lambda each: each._tree.connect(store, LOOPBACK), groups)
    return groups
