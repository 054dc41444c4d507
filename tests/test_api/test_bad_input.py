"""Bad input fails once, with the cause and the remedy, and before a cluster is started where it can."""

import threading
from functools import partial

import pytest
import torch
import torchmetrics

import raytrainer as rt
from raytrainer._api.adapters import as_cluster
from raytrainer._core.settings import Interval
from raytrainer._ray import runtime
from raytrainer._ray.placement import Capacity, place
from support.pool import split_settings
from support.tasks import Mlp, table

plan = partial(rt.Plan, batch_size=8, epochs=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(plan, batch_size=0), "Plan.batch_size is 0. It must be a whole number of 1 or more"),
        (partial(plan, batch_size=2.5), "Plan.batch_size is 2.5"),
        (partial(plan, micro_batch_size=9), r"at most batch_size \(8\)"),
        (partial(plan, epochs=None), "Set Plan.epochs or Plan.steps"),
        (partial(plan, clip_grad_norm=float("nan")), "a number above 0"),
        (partial(plan, precision="fp8"), "None or 'bf16' or 'fp16'"),
        (partial(plan, shuffle="no"), "True or False"),
        (partial(rt.Cluster, workers=-1), "0 or more"),
        (partial(rt.Cluster, workers=(3, 2)), "1 <= min <= max"),
        (partial(rt.Cluster, optimize="zero"), "'main' or 'sharded'"),
        (partial(rt.Cluster, device="gpu"), "'auto', 'cpu', 'cuda' or 'mps'"),
        (partial(rt.Cluster, balance="yes"), "True, False, or None"),
        (partial(rt.Cluster, device="cuda:1", workers=2), "a number needs workers=0"),
        (partial(rt.Cluster, device="mps", workers=2), "one device"),
        (partial(rt.Cluster, resources={"CPU": -1}), "amounts of 0 or more"),
        (partial(rt.Run, keep_last=0), "1 or more"),
        (partial(rt.Run, allow_changes=["batch_size"]), "Did you mean 'plan.batch_size'"),
        *[
            (partial(rt.Run, log_every=bad), "a number of steps")
            for bad in (0, -1, 1.5, "soon", "0.5 epochs", "5ms", True)
        ],
        *[
            (partial(rt.Run, name=bad), "Run.name")
            for bad in ("", "..", "../up", "/abs", "a\\b", "a\nb", "x" * 300, 3)
        ],
    ],
)
def test_impossible_settings_are_refused_as_they_are_made(make, message):
    with pytest.raises(rt.ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("text", "count", "unit"),
    [
        (5, 5, "steps"),
        ("5", 5, "steps"),
        ("1 Epoch", 1, "epochs"),
        ("10m", 600, "seconds"),
        ("1.5h", 5400, "seconds"),
    ],
)
def test_intervals_are_read_as_people_write_them(text, count, unit):
    assert Interval.parse(text) == Interval(count, unit)


class NoLoss(rt.Task):
    def configure_optimizers(self, total_steps):
        pass


class NoOptimizer(rt.Task):
    def compute_loss(self, batch):
        pass


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"train": "no/such/path"}, rt.DataError, "There is no file or folder at .*no/such/path"),
        ({"train": "no/such/*.parquet"}, rt.DataError, "There are no data files at"),
        ({"train": __file__}, rt.DataError, "The format of .* is unknown"),
        ({"train": table()[:0]}, rt.DataError, "The training data has no rows"),
        ({"train": []}, rt.DataError, "The training data has no rows"),
        ({"valid": table()[:0]}, rt.DataError, "The validation data has no rows"),
        ({"train": table(5), "drop_last": True}, rt.DataError, "leaves no step"),
        ({"train": {"x": [1]}}, rt.DataError, "is a dict. Pass a path"),
        ({"make_task": NoLoss}, rt.TaskError, "NoLoss has no loss. Define compute_loss"),
        ({"make_task": partial(NoOptimizer)}, rt.TaskError, "NoOptimizer has no optimizer"),
        ({"make_task": Mlp()}, rt.ConfigError, "Pass something that builds the task"),
        ({"make_task": lambda lr: Mlp()}, rt.ConfigError, "must take no arguments"),
        ({"make_task": torch.nn.ReLU}, rt.TaskError, "must give a subclass of raytrainer.Task"),
        ({"make_task": partial(Mlp, threading.Lock())}, rt.ConfigError, "can't be sent to the workers"),
        ({"micro_batch_size": None}, rt.ConfigError, "Try micro_batch_size=6"),
        ({"monitor": "valid/loss"}, rt.ConfigError, "Pass `valid` to fit"),
        ({"callbacks": [rt.EarlyStopping]}, rt.ConfigError, "functions or objects that take an event"),
        ({"storage": __file__}, rt.CheckpointError, "Can't write .*Run.storage"),
        ({"storage": "nosuch://user:hunter2@host/x"}, rt.ConfigError, "Can't open nosuch://host/x"),
        ({"track": True, "tracking_uri": "./mlruns"}, rt.ConfigError, "sqlite:///"),
        ({"initial_weights": "nowhere"}, rt.CheckpointError, "There is no checkpoint at"),
    ],
)
def test_what_can_be_known_at_once_is_refused_before_ray_starts(tmp_path, monkeypatch, change, kind, message):
    monkeypatch.setattr(runtime, "connected", lambda cluster: pytest.fail("Ray was started"))
    settings = {"make_task": Mlp, "train": table(), "valid": None, "callbacks": (), "workers": 2} | change
    arguments = {name: settings.pop(name) for name in ("make_task", "train", "valid", "callbacks")}
    with pytest.raises(kind, match=message):
        rt.fit(**arguments, **split_settings(tmp_path, settings))
    assert list(tmp_path.iterdir()) == []


def task_with(**hooks):
    return type("Custom", (Mlp,), hooks)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"compute_loss": lambda self, batch: None}, "returned None as 'loss'"),
        ({"compute_loss": lambda self, batch: self.net(batch["x"])}, r"shape \(3, 3\).*mean over the batch"),
        ({"compute_loss": lambda self, batch: {}}, "no scalar to minimize"),
        ({"compute_loss": lambda self, batch: {"loss": 1, "f1": (1, 2)}}, "name 'f1' in configure_metrics"),
        (
            {"compute_loss": lambda self, batch: self.net(batch["x"]).sum().detach()},
            "gave no parameter a gradient",
        ),
        (
            {"compute_loss": lambda self, batch: batch["x"].requires_grad_().sum()},
            "gave no parameter a gradient",
        ),
        ({"compute_loss": lambda self, batch: batch["label"]}, "the data has only these: .'id', 'x', 'y'"),
        (
            {"compute_loss": lambda self, batch: torch.empty(2**50)},
            "out of memory. Lower Plan.micro_batch_size",
        ),
        (
            {"compute_loss": lambda self, batch: Mlp.compute_loss(self, batch).backward() or 1},
            "called backward",
        ),
        ({"configure_optimizers": lambda self, steps: None}, "returned NoneType where an optimizer belongs"),
        ({"configure_metrics": lambda self: {"f1": len}}, "Use torchmetrics objects"),
        ({"loss_weight": lambda self, batch: -1}, "finite numbers of 0 or more"),
        ({"loss_weight": lambda self, batch: {"los": 1}}, r"names \['los'\], but not the term 'loss'"),
        ({"run_step": lambda self, step: step.minimize(len, optimizers="x")}, r"\['default'\]"),
        ({"place": lambda self, device: setattr(self, "collate", len)}, "would hide the hook"),
    ],
)
def test_a_task_that_breaks_its_contract_is_told_how(fit, hooks, message):
    with pytest.raises(rt.TaskError, match=message):
        fit(task_with(**hooks), table(), workers=2)


def test_the_users_exception_is_shown_once_with_its_rank_and_only_its_own_frames(fit):
    def my_loss(self, batch):
        if 22 in batch["id"]:
            raise ZeroDivisionError("my own bug")
        return Mlp.compute_loss(self, batch)

    with pytest.raises(rt.TaskError) as failure:
        fit(task_with(compute_loss=my_loss), table(), workers=3)
    text = str(failure.value)
    assert text.startswith("The worker of rank 2, in step 2, raised ZeroDivisionError")
    assert (text.count("ZeroDivisionError: my own bug"), "in my_loss" in text, "_engine" in text) == (
        1,
        True,
        False,
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_device_that_is_not_there_is_refused(fit):
    with pytest.raises(rt.ConfigError, match="finds no such device here"):
        fit(Mlp, table(), device="cuda")


def placed(resources, streams=False, capacity=None, **cluster):
    return place(rt.Cluster(**cluster), Capacity(resources, **capacity or {}), streams=streams)


def test_the_device_is_the_one_asked_for_else_cuda_else_mps_else_the_cpu():
    gpus, mac = {"CPU": 8, "GPU": 4}, {"has_mps": True}
    assert (placed(gpus).device, placed(gpus).most, placed(gpus).resources["GPU"]) == ("cuda", 4, 1)
    assert (placed(gpus, device="cpu").device, placed(gpus, device="cpu").most) == ("cpu", 1)
    assert placed({"CPU": 8}, capacity=mac).device == "mps"
    assert placed({"CPU": 8}, capacity=mac, workers=2).device == "cpu"


def test_auto_asks_on_an_autoscaling_cluster_that_has_no_gpu_node_yet(caplog):
    with pytest.raises(rt.ConfigError, match="device='cuda'"):
        placed({}, capacity={"may_grow": True})
    assert placed({"CPU": 2}, capacity={"may_grow": True}).device == "cpu"
    assert "Training on CPUs" in caplog.text


def test_a_lazy_data_set_is_left_a_cpu_or_the_run_explains_itself():
    assert placed({"CPU": 2}, streams=True, workers=2).resources == {"CPU": 0.5}
    elastic = placed({"CPU": 4}, streams=True, capacity={"nodes": 2}, workers=(2, 8))
    assert [elastic.wanted(cpus) for cpus in (0, 4, 6, 20)] == [2, 3, 5, 8]
    assert [len(elastic.shortfall(cpus)) for cpus in (4, 8, 9)] == [2, 2, 0]
    with pytest.raises(rt.ClusterError, match="the lazy data set needs one"):
        placed({"CPU": 2}, streams=True, capacity={"nodes": 2}, workers=2)


def test_resources_that_a_local_ray_can_never_have_are_refused_at_once():
    with pytest.raises(rt.ClusterError, match="need 2 GPU, and this machine has 0"):
        placed({"CPU": 4}, capacity={"own_cores": 2}, workers=2, device="cuda")


def test_habits_that_silently_do_nothing_are_warned_of(fit, caplog):
    def habitual():
        task = Mlp()
        task.layers, task.mean, task.listed = [torch.nn.Linear(1, 1)], torchmetrics.MeanMetric(), [task.net]
        return task

    fit(habitual, table(), workers=2)
    layers, metric = caplog.messages
    assert layers.startswith("The modules in layers are neither trained")
    assert metric.startswith("The metric mean is an attribute of the task")


def test_a_scaling_config_becomes_a_cluster_or_says_what_it_cannot():
    from ray.train import ScalingConfig

    config = ScalingConfig(
        num_workers=(2, 4), use_gpu=True, resources_per_worker={"CPU": 3}, accelerator_type="A10G"
    )
    resources = {"CPU": 3, "accelerator_type:A10G": 0.001}
    assert as_cluster(config) == rt.Cluster(workers=(2, 4), device="cuda", resources=resources)
    assert as_cluster(ScalingConfig()) == rt.Cluster(workers=1, device="cpu")
    for odd in ({"label_selector": {"zone": "a"}}, {"placement_strategy": "STRICT_SPREAD"}):
        with pytest.raises(rt.ConfigError, match=rf"ScalingConfig\.{next(iter(odd))}.*Leave it out"):
            as_cluster(ScalingConfig(**odd))


def test_workers_that_a_trial_could_never_get_are_refused():
    holding = Capacity(
        {"CPU": 8, "GPU": 2}, held_by_caller={"CPU": 1, "GPU": 1}, reserved=[{"CPU": 1, "GPU": 1}]
    )
    with pytest.raises(rt.ConfigError, match=r"holds a GPU.*workers=0"):
        place(rt.Cluster(), holding, streams=False)
    reserving = Capacity(
        {"CPU": 8, "GPU": 4}, held_by_caller={"CPU": 1}, reserved=[{"CPU": 1}, {"CPU": 2, "GPU": 2}]
    )
    assert place(rt.Cluster(), reserving, streams=False).least == 2
    assert place(rt.Cluster(workers=(1, 4)), reserving, streams=False).most == 2
    with pytest.raises(rt.ClusterError, match="the trial's placement group has 2"):
        place(rt.Cluster(workers=3), reserving, streams=False)
