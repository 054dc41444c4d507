"""`fit` where people call it: in a notebook, more than once, and in Ray Tune's trials."""

import textwrap

import nbformat
import pytest
import ray
import ray.train
import torch
from mlflow import MlflowClient
from nbclient import NotebookClient
from pyarrow import parquet
from ray import tune
from ray.tune.schedulers import ASHAScheduler

import raytrainer as rt
from raytrainer._checkpoint.store import RunStore
from raytrainer._core.storage import Location
from raytrainer._tracking.run_status import RunStatus
from support.plain import plain_loop
from support.processes import wait_until
from support.tasks import Mlp, table

pytestmark = pytest.mark.slow

PLAN = rt.Plan(batch_size=12, micro_batch_size=3, epochs=2, shuffle=False)


@pytest.mark.usefixtures("forked_workers")
def test_a_notebook_trains_its_own_class_twice_and_predicts(tmp_path, home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    cells = [
        """
        import pyarrow as pa, ray, torch, raytrainer as rt

        class Line(rt.Task):
            def __init__(self):
                super().__init__()
                self.slope = torch.nn.Parameter(torch.zeros(()))
            def compute_loss(self, batch):
                return (self.predict_step(batch) - batch["y"]).square().mean()
            def predict_step(self, batch):
                return self.slope * batch["x"]
            def configure_optimizers(self, total_steps):
                return torch.optim.SGD(self.parameters(), 0.25)

        data, plan = pa.table({"x": [1.0, -1.0], "y": [4.0, -4.0]}), rt.Plan(batch_size=2, micro_batch_size=1, steps=2)
        """,
        "first = rt.fit(Line, data, plan=plan, cluster=rt.Cluster(workers=2)); assert not ray.is_initialized()",
        "second = rt.fit(Line, data, data, plan=plan, run=rt.Run(initial_weights=first.checkpoint))",
        "[row['prediction'] for row in rt.predict(Line, data, checkpoint=second.checkpoint).take_all()]",
        "rt.evaluate(Line, data, checkpoint=first.checkpoint)",
    ]
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(textwrap.dedent(cell)) for cell in cells]
    )
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": str(tmp_path)}}).execute()
    shown = [
        [out.get("text") or out["data"]["text/plain"] for out in cell.outputs] for cell in notebook.cells
    ]
    assert all("Finished: completed" in "".join(outputs) for outputs in shown[1:3])
    assert (shown[3][-1], shown[4][-1]) == ("[3.75, -3.75]", "{'loss': 1.0}")


@pytest.fixture(scope="module")
def two_cpus(fork_server):
    with fork_server.in_use():
        ray.init(address="local", num_cpus=2, include_dashboard=False)
    yield
    ray.shutdown()


def tuned(trial, tmp_path, rates, **options):
    config = tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0, **options)
    results = tune.Tuner(trial, param_space={"rate": tune.grid_search(rates)}, run_config=config).fit()
    assert not results.errors
    return {result.config["rate"]: result.metrics for result in results}


def test_trials_that_hold_every_cpu_train_side_by_side(two_cpus, tmp_path):
    parquet.write_table(table(), tmp_path / "rows.parquet")

    def sgd_at(rate):
        return lambda: Mlp(lambda parameters: torch.optim.SGD(parameters, rate))

    def trial(config):
        def meet(event):
            if isinstance(event, rt.events.RunStarted):
                (tmp_path / f"started {config['rate']}").touch()
                wait_until(lambda: len(list(tmp_path.glob("started*"))) == 2, "the other trial")

        torch.set_default_dtype(torch.float64)
        run = rt.Run(storage=tmp_path / "runs", tracking_uri=f"sqlite:///{tmp_path}/mlflow.db", log_every=1)
        cluster = ray.train.ScalingConfig(num_workers=2)
        result = rt.fit(
            sgd_at(config["rate"]),
            tmp_path / "rows.parquet",
            plan=PLAN,
            cluster=cluster,
            run=run,
            callbacks=[meet],
        )
        tune.report({"loss": result.metrics["train/loss"], "run": result.run_id})

    found = tuned(trial, tmp_path, [0.1, 0.3])
    for rate, metrics in found.items():
        assert metrics["loss"] == pytest.approx(plain_loop(sgd_at(rate), table()).losses[-1], abs=1e-9)
    assert len({metrics["run"] for metrics in found.values()} - {None}) == 2


def test_workers_take_a_trials_further_bundles_and_end_when_tune_stops_it(two_cpus, tmp_path):
    class InBundle(Mlp):
        def compute_loss(self, batch):
            assert ray.util.get_current_placement_group()
            return super().compute_loss(batch)

    def trial(config):
        def report(event):
            if isinstance(event, rt.events.Validated):
                tune.report({**event.metrics, "epoch": event.epoch})

        plan, run = rt.Plan(batch_size=12, epochs=10**6), rt.Run(storage=tmp_path / "runs", track=False)
        rt.fit(InBundle, table(), table(), plan=plan, run=run, callbacks=[report])

    bundles = tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 1}])
    assert tuned(tune.with_resources(trial, bundles), tmp_path, [0], stop={"epoch": 2})[0]["epoch"] == 2
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "the trial's workers to end")


@pytest.mark.parametrize("moment", [rt.events.CheckpointSaved, rt.events.Validated])
def test_a_trial_that_tune_ends_keeps_its_weights_its_status_and_its_mlflow_run(
    two_cpus, tmp_path, new_mlflow_database, moment
):
    uri = new_mlflow_database(tmp_path / "mlflow.db")

    def trial(config):
        def report(event):
            if isinstance(event, moment) and event.metrics:
                saved = tune.Checkpoint(event.path) if moment is rt.events.CheckpointSaved else None
                tune.report(event.metrics, checkpoint=saved)

        torch.set_default_dtype(torch.float64)
        plan = rt.Plan(batch_size=12, epochs=config["epochs"], shuffle=False)
        run = rt.Run(name=f"{config['epochs']} epochs", storage=tmp_path / "runs", tracking_uri=uri)
        rt.fit(Mlp, table(), table(9), plan=plan, cluster=rt.Cluster(workers=0), run=run, callbacks=[report])

    results = tune.Tuner(
        trial,
        param_space={"epochs": tune.grid_search([3, 50])},
        tune_config=tune.TuneConfig("min", "valid/loss", scheduler=ASHAScheduler(max_t=3, grace_period=3)),
        run_config=tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    ).fit()
    assert not results.errors
    client, expected = MlflowClient(uri), plain_loop(Mlp, table(), epochs=3).task.state_dict()
    tracked = client.search_runs([client.get_experiment_by_name("raytrainer").experiment_id])
    assert {run.info.run_name: run.info.status for run in tracked} == {
        "3 epochs": "FINISHED",
        "50 epochs": "KILLED",
    }
    for result, status in zip(results, ["finished", "interrupted"], strict=True):
        folder = tmp_path / "runs" / f"{result.config['epochs']} epochs"
        assert RunStatus.read(RunStore(Location.parse(folder))).status == status
        reported = (
            result.checkpoint if moment is rt.events.CheckpointSaved else next(folder.glob("*/step-*015-*"))
        )
        torch.testing.assert_close(rt.load(Mlp, reported).state_dict(), expected)
