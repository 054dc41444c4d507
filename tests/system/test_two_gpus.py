"""A worker is killed in a group that talks over NCCL."""

from functools import partial

import pytest
import torch

import raytrainer as rt
from support.nodes import Director, Unhurried
from support.plain import assert_same_run
from support.pool import split_settings
from support.tasks import table


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("optimize", ["sharded", "main"])
def test_the_survivor_aborts_its_communicator_and_regroups(tmp_path, monkeypatch, optimize):
    def script(run):
        yield lambda event: len(run.workers) == 2
        yield run.steps()
        first, survivor = run.workers
        first.kill()
        yield run.size(2)
        assert run.workers[0] == survivor
        yield run.steps(2)

    def fit(callbacks=(), **settings):
        settings = split_settings(tmp_path / "runs", {"device": "cuda", "epochs": 1, **settings})
        return rt.fit(task, table(2400), table(50), callbacks=callbacks, **settings)

    task, director = partial(Unhurried, tmp_path), Director(script, tmp_path, monkeypatch)
    result = fit([director], workers=2, optimize=optimize)
    assert director.finished
    assert_same_run(result, fit(), task, tolerance=1e-6)
