"""A real kube-apiserver on loopback, and the checks that KubeRay's operator would add to its schemas."""

import gzip
import os
import re
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from support.processes import ROOT, Child, free_ports, wait_until
from support.requirements import require


def render(folder):
    require(shutil.which("kustomize"), "kustomize on the PATH")
    built = subprocess.run(
        ["kustomize", "build", ROOT / "k8s" / folder], capture_output=True, text=True, check=False
    )
    assert (built.returncode, built.stderr) == (0, "")
    return list(yaml.safe_load_all(built.stdout))


def only(resources, kind):
    (found,) = [each for each in resources if each["kind"] == kind]
    return found


def pod_templates(resources):
    """By a name that a pod could have."""
    job = only(resources, "RayJob")["spec"]
    found = {
        "mlflow": only(resources, "Deployment")["spec"]["template"],
        "submitter": job["submitterPodTemplate"],
    }
    for owner, cluster in {
        "job": job["rayClusterSpec"],
        "cluster": only(resources, "RayCluster")["spec"],
    }.items():
        found[f"{owner}-head"] = cluster["headGroupSpec"]["template"]
        found |= {f"{owner}-{group['groupName']}": group["template"] for group in cluster["workerGroupSpecs"]}
    return found


def operators_objections(resource):
    """The rules of KubeRay 1.7 that its schemas don't hold."""
    name, spec = resource["metadata"]["name"], resource["spec"]
    is_job = resource["kind"] == "RayJob"
    cluster = spec["rayClusterSpec"] if is_job else spec
    groups = cluster["workerGroupSpecs"]
    pods = [group["template"]["spec"] for group in [cluster["headGroupSpec"], *groups]]
    rules = {
        "name": len(name) <= (47 if is_job else 53) and re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", name),
        "containers": all(pod["containers"] for pod in pods),
        "replicas": all(0 <= group["minReplicas"] <= group["maxReplicas"] for group in groups),
        "token": "authOptions" not in cluster or cluster.get("rayVersion"),
        "restarts": all(pod.get("restartPolicy", "Never") == "Never" for pod in pods),
    }
    if is_job:
        rules |= {
            "entrypoint": spec.get("entrypoint"),
            "ttl": spec.get("shutdownAfterJobFinishes") or not spec.get("ttlSecondsAfterFinished"),
            "suspend": spec.get("shutdownAfterJobFinishes") or not spec.get("suspend"),
            "retries": not (spec.get("backoffLimit") and spec.get("clusterSelector")),
        }
    return [rule for rule, holds in rules.items() if not holds]


@contextmanager
def api_server(folder):
    """Yields a kubectl for a server that knows KubeRay's schemas."""
    require(all(map(shutil.which, ["etcd", "kube-apiserver", "kubectl"])), "etcd, kube-apiserver and kubectl")
    schemas = os.environ.get("KUBERAY_CRDS") and list(Path(os.environ["KUBERAY_CRDS"]).glob("*.yaml.gz"))
    require(schemas, "KUBERAY_CRDS, a folder of KubeRay's gzipped schemas")
    (port, client_port, peer_port), token = free_ports(3), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters")
    (folder / "key").write_bytes(
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    )
    store = f"http://127.0.0.1:{client_port}"
    etcd = ["etcd", "--data-dir=etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls=http://127.0.0.1:{peer_port}", "--unsafe-no-fsync"]
    server = ["kube-apiserver", f"--etcd-servers={store}", "--cert-dir=certificates", f"--secure-port={port}"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--token-auth-file=tokens", "--service-account-key-file=key", "--service-account-issuer=test"]
    server += ["--service-account-signing-key-file=key", "--service-cluster-ip-range=10.96.0.0/24"]
    server += ["--disable-admission-plugins=ServiceAccount"]  # no controller makes the default ones

    def kubectl(*arguments, resources=(), text=None):
        address = [f"--server=https://127.0.0.1:{port}", f"--token={token}", "--insecure-skip-tls-verify"]
        command = ["kubectl", "--kubeconfig=/dev/null", *address, *arguments]
        text = text or yaml.safe_dump_all(resources)
        return subprocess.run(command, input=text, capture_output=True, text=True, check=False)

    with ExitStack() as stack:
        for command in (etcd, server):
            stack.enter_context(Child(command, folder / f"{command[0]}.log", cwd=folder))
        wait_until(lambda: kubectl("get", "--raw=/readyz").returncode == 0, "the API server", every=0.5)
        for file in schemas:
            kubectl(
                "apply", "--server-side", "-f-", text=gzip.decompress(file.read_bytes()).decode()
            ).check_returncode()
        wait_until(lambda: kubectl("get", "rayjobs,rayclusters").returncode == 0, "the new kinds", every=0.2)
        yield kubectl
