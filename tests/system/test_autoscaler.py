"""Ray's real autoscaler, with the provider that starts its nodes on this machine."""

import json
import subprocess
from functools import partial

import pyarrow.parquet as pq
import pytest
import ray
import ray.data
import torch

import raytrainer as rt
from support.nodes import LOOPBACK, Director, Nodes, Unhurried
from support.plain import assert_same_run
from support.pool import split_settings
from support.processes import free_port, program, wait_until
from support.tasks import table

pytestmark = pytest.mark.slow

HEAD_ID = "f" * 51 + "00000"
MOST_NODES = 3
COMMANDS = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]


def configuration(port):
    worker = {
        "resources": {"CPU": 1, "object_store_memory": 200_000_000},
        "min_workers": 0,
        "max_workers": MOST_NODES,
    }
    return {
        "cluster_name": "test",
        "max_workers": MOST_NODES,
        "idle_timeout_minutes": 0.25,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"{LOOPBACK}:{port}",
            "head_node_id": HEAD_ID,
            **dict.fromkeys(
                [
                    "launch_multiple",
                    "use_node_id_as_ip",
                    "disable_node_updaters",
                    "disable_launch_config_check",
                ],
                True,
            ),
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": worker | {"node_config": {}},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}_commands": [] for kind in COMMANDS},
    }


@pytest.mark.parametrize(("lazy", "most"), [(False, MOST_NODES), (True, MOST_NODES - 1)])
@pytest.mark.usefixtures("forked_workers")
def test_a_run_grows_from_no_node_to_its_maximum_and_leaves_no_demand(tmp_path, monkeypatch, lazy, most):
    """A lazy data set needs a node of its own."""

    def script(run):
        yield lambda event: len(run.workers) == most
        yield run.steps(3)

    def fit(data, callbacks=(), **settings):
        settings = split_settings(tmp_path / "runs", {"bitwise": True, "steps": 600, **settings})
        return rt.fit(task, data, table(50), callbacks=callbacks, **settings)

    def status():
        return subprocess.run([program("ray"), "status"], capture_output=True, text=True, check=True).stdout

    torch.set_default_dtype(torch.float32)
    pq.write_table(table(7200), file := tmp_path / "rows.parquet")
    task, port = partial(Unhurried, tmp_path), free_port()
    (tmp_path / "cluster.yaml").write_text(json.dumps(configuration(port)))
    with monkeypatch.context() as patch:
        for name in ("RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"):
            patch.setenv(name, "1")
        with monkeypatch.context() as for_the_head:
            for name in ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"):
                for_the_head.setenv(name, HEAD_ID)
            nodes = Nodes(patch, port=port, flags=[f"--autoscaling-config={tmp_path}/cluster.yaml"])
        with nodes, ray.init(logging_level="error"):  # the driver lives on, as a notebook's would
            with pytest.raises(rt.ConfigError, match="can't tell whether GPUs will come"):
                fit(file, workers=1, device="auto")
            data = ray.data.from_arrow(table(7200)).map_batches(lambda rows: rows) if lazy else file
            director = Director(script, tmp_path, patch)
            result = fit(data, [director], workers=(1, most))
            assert director.finished
            wait_until(
                lambda: sum(node["Alive"] for node in ray.nodes()) == 1, "the nodes to go", 60, every=1
            )
            assert "(no resource demands)" in status()
            assert "(none)" in status().partition("From request_resources:")[2]
    assert_same_run(result, fit(file), task, tolerance=0)
