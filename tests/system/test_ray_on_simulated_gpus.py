"""Ray's own actors on simulated GPUs, which Ray takes for real ones. Only the actors load the simulation."""

import importlib
import re

import pytest
import ray

import raytrainer as rt
from support.on_simulated_gpu import OnSimulatedGpu
from support.plain import assert_same_run
from support.pool import split_settings
from support.processes import Child, program
from support.tasks import Mlp, Noisy, table

DRILLED = """
import ray, raytrainer as rt
from support.on_simulated_gpu import OnSimulatedGpu
from support.tasks import Noisy, table
import torch

class Checked(Noisy):
    def compute_loss(self, batch):
        assert batch["x"].device.type == "sim" and torch.are_deterministic_algorithms_enabled()
        return super().compute_loss(batch)

ray.init("local", num_cpus=4, num_gpus=2, include_dashboard=False)
rt.fit(OnSimulatedGpu(Checked), table(), plan=rt.Plan(batch_size=10, micro_batch_size=5, epochs=4))
"""


@pytest.fixture
def fit(tmp_path, gpus, forked_workers):
    def fit(task, **settings):
        return rt.fit(task, table(), table(9), **split_settings(tmp_path / "runs", settings))

    ray.init("local", num_cpus=4, num_gpus=gpus, include_dashboard=False)
    yield fit
    ray.shutdown()


@pytest.mark.parametrize("gpus", [3])
def test_a_gpu_that_fails_for_good_costs_its_worker_and_is_given_to_no_other(fit, tmp_path, caplog):
    def marker():
        return tmp_path / f"broken {ray.get_gpu_ids()}"

    def check_this_gpu():
        if ray.get_gpu_ids() and marker().exists():
            runtime = importlib.import_module("simulated_gpu").runtime
            runtime.gpu.fail(*runtime.ECC)

    class Failing(Noisy):
        def __init__(self):
            super().__init__(dropout=0.0)
            check_this_gpu()

        def compute_loss(self, batch):
            if 33 in batch["id"] and not list(tmp_path.glob("broken*")):
                marker().touch()
                check_this_gpu()
            return super().compute_loss(batch)

    result = fit(OnSimulatedGpu(Failing), workers=2, device="auto")
    (recovery,) = result.recoveries
    assert re.search("rank 1, the worker on .* can't go on.*uncorrectable ECC error", recovery.cause)
    assert caplog.text.count("A new worker stays out, and holds its GPU") == 1
    assert_same_run(result, fit(Failing), Noisy, tolerance=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1])
def test_two_workers_on_one_gpu_may_evaluate_but_not_train(fit):
    halves = {"workers": 2, "device": "cuda", "resources": {"GPU": 0.5}}
    with pytest.raises(rt.ConfigError, match="ranks 0 and 1 are on the same GPU"):
        fit(OnSimulatedGpu(Mlp), **halves)
    trained = fit(Mlp)
    scores = rt.evaluate(
        OnSimulatedGpu(Mlp), table(9), checkpoint=trained.checkpoint, cluster=rt.Cluster(**halves)
    )
    assert scores == pytest.approx({"loss": trained.metrics["valid/loss"]})


@pytest.mark.slow
def test_the_drill_runs_deterministic_kernels_through_a_kill_a_freeze_and_a_drain(tmp_path):
    (tmp_path / "job.py").write_text(DRILLED)
    with Child([program("raytrainer"), "drill", tmp_path / "job.py"], tmp_path / "log") as drill:
        assert drill.process.wait(280) == 0, drill.output
    assert re.findall(r"(kill|freeze|drain) ", drill.output) == ["kill", "freeze", "drain"]
