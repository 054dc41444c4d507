"""Dead peers, failing GPUs and wrong settings, in a group that talks over NCCL."""

import os
import time
from functools import partial
from itertools import count

import pytest
import torch

import raytrainer as rt
from raytrainer._comm import backends, nccl
from raytrainer._comm.group import Group
from raytrainer._core.errors import PeerLostError
from support.gpu import DEVICE, needs_simulation, simulation
from support.plain import assert_same_run
from support.pool import Fault
from support.tasks import Mlp, Noisy, table
from support.workers import die

RUN = {"train": table(), "valid": table(20, seed=1), "bitwise": True, "shuffle": True}


def before_call(owner, name, number, act):
    """Makes a plant that calls `act` before that call of a function."""

    def change():
        plain, calls = getattr(owner, name), count(1)

        def changed(*args, **kwargs):
            if next(calls) == number:
                act()
            return plain(*args, **kwargs)

        setattr(owner, name, changed)

    return change


def die_late():
    time.sleep(0.5)  # so that the others are well inside their wait
    die()


def process_ids(fit):
    return fit.worker_group.inspect(lambda _: os.getpid())


@pytest.mark.parametrize("optimize", ["main", "sharded"])
def test_a_kill_ends_in_the_calm_runs_bits(on_gpu, optimize, record_property):
    torch.set_default_dtype(torch.float32)
    result = on_gpu(Noisy, **RUN, workers=(1, 3), optimize=optimize, faults=[Fault(14, "kill", (0,))])
    (recovery,) = result.recoveries
    assert (recovery.workers_after, recovery.step > 0) == (2, True)
    assert_same_run(result, on_gpu(Noisy, **RUN), Noisy, tolerance=0)
    record_property("seconds_lost", recovery.seconds_lost)


class Reading(Mlp):
    """It reads its weights after each update, so that the host waits for them to arrive."""

    def run_step(self, step):
        super().run_step(step)
        if self.net[0].weight.isnan().any():
            self.meet_nan()

    def meet_nan(self):
        pass


DEATHS = {
    "connecting": before_call(backends, "connect_nccl", 1, die_late),
    "warming up": before_call(nccl, "_warm_up", 1, die_late),
    "launching": before_call(Group, "reduce", 2, die_late),
    "waiting for gradients": before_call(Group, "reduce", 2, die_late),
    "waiting for weights": before_call(Group, "broadcast", 4, die_late),
}


@pytest.mark.parametrize(
    "phase", [pytest.param(phase, marks=[needs_simulation] * (phase == "launching")) for phase in DEATHS]
)
def test_survivors_come_free_of_a_dead_peer(fit, on_gpu, pool, plant, phase, record_property):
    if phase == "launching":
        plant(lambda: setattr(simulation.nccl.ProcessGroupNCCL, "queue_depth", 0))
    survivors = pool.ask(dict.fromkeys([1, 2], lambda _: os.getpid()))
    plant(DEATHS[phase], [0])
    deaths = len(pool.exit_codes)
    result = on_gpu(Reading, table(), workers=(1, 3), optimize="main", epochs=1)
    record_property("seconds_to_come_free", pool.seconds_to_come_free)
    assert pool.seconds_to_come_free < 30  # by default, torch holds a survivor for a minute or more
    assert (len(pool.exit_codes), process_ids(fit)) == (deaths + 1, survivors)
    assert_same_run(result, fit(Mlp, table(), epochs=1), Mlp)


def test_after_a_launch_that_failed_no_later_collective_pairs_with_the_wrong_one(on_gpu, plant):
    def fail_once():
        reduce_scatter = Group.reduce_scatter

        def refuse(_):
            raise ValueError("this launch failed")

        def first_reduce(group, part, whole):
            Group.reduce_scatter = reduce_scatter
            return group._launch(refuse, whole.device)

        Group.reduce_scatter = first_reduce

    plant(lambda: None, [0])
    plant(fail_once, [1])
    with pytest.raises(rt.TaskError, match="this launch failed"):
        on_gpu(partial(Mlp, width=30_000), table(), workers=2)


def test_a_device_side_assert_is_the_tasks_error_and_is_not_retried(on_gpu, pool, plant):
    class BadLabel(Mlp):
        """The next micro-batch is on its way when this one fails."""

        def compute_loss(self, batch):
            return super().compute_loss({**batch, "y": torch.where(batch["id"] == 19, 99, batch["y"])})

    plant(lambda: None)  # the assert spoils a process for good
    deaths = len(pool.exit_codes)
    with pytest.raises(rt.TaskError, match=r"(?s)rank 1, in step 2.*device-side assert.*out of range"):
        on_gpu(BadLabel, table(), workers=2)
    assert len(pool.exit_codes) == deaths


@needs_simulation
@pytest.mark.parametrize("library", ["NCCL", "cuBLAS"])
def test_an_assert_that_a_library_meets_first_is_still_named_as_the_tasks_error(on_gpu, plant, library):
    def fail():
        simulation.runtime.gpu.fail(*simulation.runtime.ASSERT)
        if library == "cuBLAS":
            raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")

    place = (nccl.Communicator, "launch") if library == "NCCL" else (Mlp, "compute_loss")
    plant(before_call(*place, 2, fail), [1])
    with pytest.raises(rt.TaskError, match=r"(?s)rank 1.*device-side assert.*out of range"):
        on_gpu(Mlp, table(), workers=2)


@needs_simulation
@pytest.mark.parametrize("where", ["a kernel", "cuBLAS", "connecting"])
def test_a_failing_gpu_counts_as_a_lost_worker(on_gpu, pool, plant, where):
    def fail():
        simulation.runtime.gpu.fail(*simulation.runtime.ECC)
        if where == "cuBLAS":
            raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")

    place = (nccl, "_warm_up", 1) if where == "connecting" else (Noisy, "compute_loss", 9)
    plant(before_call(*place, fail), [1])
    deaths = len(pool.exit_codes)
    result = on_gpu(Noisy, **RUN, workers=2)
    assert len(pool.exit_codes) == deaths + 1
    assert where == "connecting" or "uncorrectable ECC error" in result.recoveries[0].cause
    assert_same_run(result, on_gpu(Noisy, **RUN), Noisy, tolerance=0)


@needs_simulation
def test_a_gpu_that_fails_as_it_is_opened_is_a_cluster_error(on_gpu, monkeypatch):
    monkeypatch.setattr(simulation.runtime.gpu, "error", None)
    simulation.runtime.gpu.fail(*simulation.runtime.ECC)
    with pytest.raises(rt.ClusterError, match=r"The GPU failed \(CUDA error: uncorrectable ECC"):
        on_gpu(Mlp, table())


def test_a_group_that_is_closed_launches_nothing():
    (group := Group(0, 2)).close()
    with pytest.raises(PeerLostError, match="NCCL was aborted"):
        group.reduce(torch.ones(1, device=DEVICE), 0)


@needs_simulation
@pytest.mark.parametrize("check", ["on the host", "in a kernel"])
def test_the_garbage_of_an_aborted_collective_is_not_blamed_on_the_task(fit, on_gpu, plant, tmp_path, check):
    class Careful(Reading):
        def meet_nan(self):
            (tmp_path / "met garbage").touch()
            if check == "in a kernel":
                simulation.runtime.gpu.fail(*simulation.runtime.ASSERT)
            raise ValueError("The weights are NaN")

    plant(DEATHS["waiting for weights"], [0])
    result = on_gpu(Careful, table(), workers=(1, 2), optimize="main", epochs=1)
    assert (tmp_path / "met garbage").exists()
    assert_same_run(result, fit(Mlp, table(), epochs=1), Mlp)


@pytest.mark.parametrize("numbers", [[0, 1], [1]], ids=["everywhere", "on one node"])
def test_a_wrong_nccl_setting_is_reported_once_in_nccls_words(fit, on_gpu, pool, plant, numbers):
    for number in numbers:
        pool.replace(number)  # NCCL reads its settings once in a process
    plant(lambda: None, [0])
    plant(lambda: os.environ.update(NCCL_SOCKET_IFNAME="nonesuch0"), numbers)
    with pytest.raises(rt.ClusterError, match=rf"(?s)all of them are alive. Rank {numbers[0]} .*NCCL error"):
        on_gpu(Mlp, table(), workers=2)
    assert fit.worker_group.calls == 1


def test_nccl_that_never_connects_is_given_up_with_a_message(on_gpu, plant):
    plant(lambda: setattr(nccl, "CONNECT_SECONDS", 0.5), [0, 1])
    plant(before_call(backends, "connect_nccl", 1, partial(time.sleep, 600)), [1])
    with pytest.raises(rt.ClusterError, match=r"(?s)no connection after 0\.5 s.*NCCL_DEBUG=INFO"):
        on_gpu(Mlp, table(), workers=2)


@needs_simulation
def test_torchs_cache_is_emptied_before_nccl_asks_for_memory(on_gpu, plant):
    def check():
        assert simulation.runtime.gpu.caches_emptied == 1

    plant(lambda: setattr(simulation.runtime.gpu, "caches_emptied", 0), [0])
    plant(before_call(backends, "connect_nccl", 1, check), [0])
    assert on_gpu(Mlp, table(), workers=2, steps=1).steps == 1


def test_several_workers_on_one_gpu_are_refused(on_gpu, plant):
    def take_the_first_gpu():
        os.environ.pop("NCCL_HOSTID", None)
        if simulation:
            os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        else:
            torch.cuda.set_device(0)

    plant(take_the_first_gpu, [0, 2])
    with pytest.raises(rt.ConfigError, match=r"ranks 0 and 2 are on the same GPU.*'GPU': 1"):
        on_gpu(Mlp, table(), workers=3)
