"""Compares what MLflow holds with a run's result."""

from pathlib import Path


def only_run(client, experiment):
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run


def artifact_names(client, run_id):
    return {Path(entry.path).name for entry in client.list_artifacts(run_id, "checkpoints")}


def assert_mirrors(client, result):
    """Every computed point is there exactly once, and no other."""

    def computed(points):
        return sorted(point for point in points if not point[0].startswith("perf/"))

    keys = client.get_run(result.run_id).data.metrics
    held = [(m.key, m.step, m.value) for key in keys for m in client.get_metric_history(result.run_id, key)]
    assert len({(key, step) for key, step, _ in held}) == len(held)
    assert computed(held) == computed((p["key"], p["step"], p["value"]) for p in result.history.to_pylist())
