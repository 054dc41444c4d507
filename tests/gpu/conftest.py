from functools import partial

import pytest

from support.gpu import WORKERS, set_up_worker
from support.pool import Pool


@pytest.fixture(scope="session")
def pool():
    with Pool(WORKERS, set_up_worker) as processes:
        yield processes


@pytest.fixture
def on_gpu(fit):
    return partial(fit, device="cuda")


@pytest.fixture
def plant(pool):
    """Calls a function in the workers with the given numbers. They are replaced after the test."""
    spoiled = set()

    def plant(change, numbers=range(WORKERS)):
        spoiled.update(numbers)
        pool.ask(dict.fromkeys(numbers, lambda _: change()))

    yield plant
    for number in spoiled:
        pool.replace(number)
