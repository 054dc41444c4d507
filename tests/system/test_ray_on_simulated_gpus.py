"""Ray's own actors on simulated GPUs, which Ray takes for real ones. Only the actors load the simulation."""

import importlib
import re
from contextlib import suppress
from functools import partial

import pytest
import ray

import raytrainer as rt
from support.nodes import Director, Unhurried
from support.on_simulated_gpu import OnSimulatedGpu
from support.plain import assert_same_run
from support.pool import split_settings
from support.processes import Child, program
from support.tasks import Mlp, table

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
    def fit(task, rows=50, callbacks=(), **settings):
        settings = split_settings(tmp_path / "runs", {"epochs": 1, **settings})
        return rt.fit(task, table(rows), table(9), callbacks=callbacks, **settings)

    ray.init("local", num_cpus=4, num_gpus=gpus, include_dashboard=False)
    yield fit
    ray.shutdown()


class OnFailingGpu(Unhurried):
    """The first worker to see the file `fail` loses its GPU, and so does every later worker that gets that GPU."""

    def __init__(self, signals):
        super().__init__(signals)
        self.net[3].p = 0  # dropout would differ from the CPU's
        self.check_the_gpu()

    def compute_loss(self, batch):
        self.check_the_gpu()
        return super().compute_loss(batch)

    def check_the_gpu(self):
        broken = self.signals / f"broken {ray.get_gpu_ids()}"
        with suppress(FileNotFoundError):
            (self.signals / "fail").rename(broken)
        if broken.exists():
            runtime = importlib.import_module("simulated_gpu").runtime
            runtime.gpu.fail(*runtime.ECC)


@pytest.mark.parametrize("gpus", [2])
def test_a_gpu_that_fails_for_good_costs_its_worker_and_not_the_run(fit, tmp_path, caplog, monkeypatch):
    def script(run):
        yield lambda event: len(run.workers) == 2
        yield run.steps(3)
        (tmp_path / "fail").touch()
        yield run.size(1)
        yield lambda event: "A new worker stays out, and holds its GPU" in caplog.text
        yield run.steps(2)

    task, director = partial(OnFailingGpu, tmp_path), Director(script, tmp_path, monkeypatch)
    result = fit(OnSimulatedGpu(task), 2400, [director], workers=(1, 2), device="auto", max_restarts=1)
    assert director.finished
    assert re.search("the worker on .* can't go on.*uncorrectable ECC error", result.recoveries[-1].cause)
    assert_same_run(result, fit(task, 2400), task, tolerance=1e-6)


class Offloaded(Mlp):
    def configure_optimizers(self, total_steps):
        self.sgd = super().configure_optimizers(total_steps)
        return self.sgd

    def run_step(self, step):
        super().run_step(step)
        assert [each["momentum_buffer"].is_cpu for each in self.sgd.state.values()] == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1])
def test_an_actor_offloads_its_optimizer_state(fit):
    result = fit(OnSimulatedGpu(Offloaded), workers=1, device="cuda", offload_optimizer=True)
    assert_same_run(result, fit(Mlp), Mlp)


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
