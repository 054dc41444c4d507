"""The manifests against a real API server, and the commands in them against local nodes. No operator runs."""

import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import version

import pytest
import requests
import yaml
from mlflow import MlflowClient

from support.kubernetes import api_server, only, operators_objections, pod_templates, render
from support.mlflow import artifact_names, only_run
from support.nodes import Nodes
from support.processes import ROOT
from support.servers import MlflowServer
from support.submitted import Submitted

OVERLAYS = sorted(f"overlays/{folder.name}" for folder in (ROOT / "k8s" / "overlays").iterdir())
APPLY = ("apply", "--server-side", "--validate=strict", "--warnings-as-errors", "-f-")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as kubectl:
        assert kubectl(*APPLY, resources=[only(render("base"), "Namespace")]).returncode == 0
        yield kubectl


@pytest.fixture(params=["base", *OVERLAYS])
def resources(request):
    return render(request.param)


def as_pod(name, template):
    return {
        **template,
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "raytrainer"},
    }


def submitter_probe(job):
    return job["submitterPodTemplate"]["spec"]["containers"][0]["livenessProbe"]


def passes_the_submitter_probe(job, dashboard):
    """The operator gives the submitter the head's address without a scheme."""
    program, *arguments = submitter_probe(job)["exec"]["command"]
    assert program == "python"
    env = os.environ | {"RAY_DASHBOARD_ADDRESS": dashboard.removeprefix("http://")}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True).returncode == 0


def test_the_server_takes_every_resource_and_admits_every_pod_as_restricted(kubectl, resources):
    applied = kubectl(*APPLY, resources=resources)
    assert applied.returncode == 0, applied.stderr
    pods = [as_pod(name, template) for name, template in pod_templates(resources).items()]
    admitted = kubectl(*APPLY, "--dry-run=server", resources=pods)
    assert admitted.returncode == 0, admitted.stderr
    assert [operators_objections(only(resources, kind)) for kind in ("RayJob", "RayCluster")] == [[], []]


def test_the_server_refuses_a_misspelt_field_and_a_root_pod(kubectl):
    resources = render("overlays/cpu")
    job = only(resources, "RayJob")
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    group["maxReplica"] = group.pop("maxReplicas")
    refused = kubectl(*APPLY, resources=[job])
    assert (refused.returncode, "maxReplica" in refused.stderr) == (1, True)
    del group["template"]["spec"]["securityContext"]
    assert "violates PodSecurity" in kubectl(*APPLY, resources=[as_pod("root", group["template"])]).stderr


def test_the_operators_rules_catch_what_the_schema_lets_through(kubectl):
    job = only(render("overlays/cpu"), "RayJob")
    job["metadata"]["name"] = "x" * 48
    job["spec"] |= {
        "shutdownAfterJobFinishes": False,
        "ttlSecondsAfterFinished": 5,
        "clusterSelector": {"a": "b"},
    }
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["minReplicas"] = 9
    del job["spec"]["entrypoint"]
    assert kubectl(*APPLY, "--dry-run=server", resources=[job]).returncode == 0
    assert operators_objections(job) == ["name", "replicas", "entrypoint", "ttl", "retries"]


def test_the_parts_fit_each_other(resources):
    job, cluster = (only(resources, kind)["spec"] for kind in ("RayJob", "RayCluster"))
    settings, pods = only(resources, "ConfigMap")["data"], pod_templates(resources)
    assert job["rayClusterSpec"] == cluster
    assert (cluster["rayVersion"], cluster["authOptions"]) == (version("ray"), {"mode": "token"})
    (group,) = cluster["workerGroupSpecs"]
    assert group["replicas"] == group["minReplicas"]
    per_pod = int(group["template"]["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu", 1))
    assert (
        int(re.search(r"--cluster.workers \d+ (\d+)", job["entrypoint"])[1]) <= per_pod * group["maxReplicas"]
    )
    assert job["backoffLimit"] > 0
    assert "--run.name" in job["entrypoint"]

    claims = {each["metadata"]["name"] for each in resources if each["kind"] == "PersistentVolumeClaim"}
    user = int(re.search(r"^USER (\d+)", (ROOT / "k8s" / "Dockerfile").read_text(), re.MULTILINE)[1])
    images = set()
    for name, pod in ((name, template["spec"]) for name, template in pods.items()):
        (container,) = pod["containers"]
        images.add(container["image"])
        assert container["resources"]["limits"].keys() >= {"cpu", "memory"}
        assert pod["securityContext"]["runAsUser"] == user
        assert {volume["persistentVolumeClaim"]["claimName"] for volume in pod.get("volumes", ())} <= claims
        assert ("NotIn" in str(pod.get("affinity"))) == (not name.endswith("workers"))
        if "-" in name:  # a Ray node
            assert pod["terminationGracePeriodSeconds"] > int(
                settings["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]
            )
            mounted = settings["RAYTRAINER_STORAGE"] in [
                each["mountPath"] for each in container["volumeMounts"]
            ]
            has_keys = {"secretRef": {"name": "s3"}} in container["envFrom"]
            assert has_keys if settings["RAYTRAINER_STORAGE"].startswith("s3://") else mounted
    assert len(images) == 1


def test_a_lost_head_fails_the_submitters_before_the_operator_gives_up_without_a_retry(resources):
    job = only(resources, "RayJob")["spec"]
    probe, retries = submitter_probe(job), job["submitterConfig"]["backoffLimit"]
    per_submitter = (probe["failureThreshold"] + 1) * max(probe["periodSeconds"], probe["timeoutSeconds"])
    delays = sum(10 * 2**retry for retry in range(retries))  # Kubernetes' back-off between a Job's pods
    assert (retries + 1) * (per_submitter + probe["terminationGracePeriodSeconds"]) + delays < 300
    assert "activeDeadlineSeconds" not in job  # the other failure that KubeRay doesn't retry

    (variable,) = yaml.safe_load((ROOT / "k8s" / "operator-values.yaml").read_text())["env"]
    assert variable["name"] == "RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS"
    assert variable["value"].isdigit()  # the operator takes anything else for its default
    assert int(variable["value"]) >= 24 * 3600
    assert "--values k8s/operator-values.yaml" in (ROOT / "docs" / "kubernetes.md").read_text()


@pytest.mark.usefixtures("forked_workers")
def test_the_rayjobs_entrypoint_and_environment_train_against_the_deployments_server(tmp_path, monkeypatch):
    resources = render("overlays/cpu")
    job, settings = only(resources, "RayJob")["spec"], only(resources, "ConfigMap")["data"]
    _, _, *flags = pod_templates(resources)["mlflow"]["spec"]["containers"][0]["command"]
    flags = [
        flag.replace("/mlflow/", "{folder}/") for flag in flags if not flag.startswith(("--host", "--port"))
    ]
    with MlflowServer(tmp_path, flags) as server:
        service = settings["MLFLOW_TRACKING_URI"].removeprefix("http://")
        for host, status in {service: 200, "mlflow.raytrainer.svc:5000": 200, "other:5000": 403}.items():
            url = f"{server.uri}/api/2.0/mlflow/experiments/get?experiment_id=0"
            assert requests.get(url, headers={"Host": host}, timeout=60).status_code == status

        here = {"MLFLOW_TRACKING_URI": server.uri, "RAYTRAINER_STORAGE": str(tmp_path / "volume")}
        assert here.keys() <= settings.keys()
        for name, value in (settings | here).items():
            monkeypatch.setenv(name, value)
        head = [
            f"--{name}={value}"
            for name, value in job["rayClusterSpec"]["headGroupSpec"]["rayStartParams"].items()
        ]
        with Nodes(monkeypatch, jobs=True, flags=head, cwd=ROOT) as nodes:
            submitted = Submitted(nodes, tmp_path, *shlex.split(job["entrypoint"]), flags=())
            submitted.wait_for("Run digits")
            nodes.add()  # after the job, as an autoscaler would
            assert submitted.outcome() == ("SUCCEEDED", 0), submitted.log
            assert passes_the_submitter_probe(job, nodes.dashboard)
        assert not passes_the_submitter_probe(job, nodes.dashboard)
        client = MlflowClient(server.uri)
        run = only_run(client, "raytrainer")
        assert (run.info.status, run.data.metrics["valid/accuracy"] > 0.95) == ("FINISHED", True)
        kept = {folder.name for folder in (tmp_path / "volume" / "digits" / "checkpoints").iterdir()}
        assert artifact_names(client, run.info.run_id) == kept
