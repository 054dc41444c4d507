import pytest
import ray

import raytrainer as rt
from support.fork_server import ray_processes
from support.pool import split_settings
from support.processes import wait_until


@pytest.fixture(scope="package", autouse=True)
def users_own_ray(fork_server):
    with fork_server.in_use():
        ray.init(address="local", num_cpus=2, include_dashboard=False)
    yield
    ray.shutdown()


@pytest.fixture
def fit(tmp_path):
    """`rt.fit` with flat arguments, on Ray actors."""

    def fit(make_task, train, valid=None, *, callbacks=(), **settings):
        return rt.fit(
            make_task, train, valid, callbacks=callbacks, **split_settings(tmp_path / "runs", settings)
        )

    yield fit
    wait_until(lambda: not ray_processes("Worker"), "the actors to end", seconds=20)
    assert ray.is_initialized()
