"""What the GPU image and overlays must hold for NCCL. No image is built here, and no pod runs."""

import re

import pytest

from support.kubernetes import only, render
from support.processes import ROOT


def test_the_gpu_image_installs_the_libraries_that_nccl_loads_for_infiniband():
    stages = re.split(r"^FROM ", (ROOT / "k8s" / "Dockerfile").read_text(), flags=re.MULTILINE)
    (gpu,) = [stage.replace("\\\n", "") for stage in stages if stage.startswith("base AS gpu")]
    packages = re.search(r"^RUN .*apt-get install ([^&]*)", gpu, re.MULTILINE)[1].split()
    assert {"libibverbs1", "ibverbs-providers"} <= set(packages)


@pytest.mark.parametrize(("overlay", "gpus", "rdma"), [("spot-gpu", 1, False), ("multi-gpu", 8, True)])
def test_the_job_asks_for_whole_pods_that_have_what_its_workers_need(overlay, gpus, rdma):
    job = only(render(f"overlays/{overlay}"), "RayJob")["spec"]
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = group["template"]["spec"]["containers"]
    limits = container["resources"]["limits"]
    least, most = map(int, re.search(r"--cluster.workers (\d+) (\d+)", job["entrypoint"]).groups())
    assert (int(limits["nvidia.com/gpu"]), least, most) == (gpus, gpus, gpus * group["maxReplicas"])
    assert int(limits["cpu"]) > gpus  # each worker takes one, and reading the data takes another
    assert any(name.startswith("rdma/") for name in limits) == rdma
    assert "--cluster.device cuda" in job["entrypoint"]
    assert container["image"].endswith(":gpu")
