"""Memory limits. The cgroups are simulated by files, and the machine's own limit is real."""

import math
import sys

import psutil
import pytest

from raytrainer._worker.host_memory import capacities, spare_bytes

MACHINE = {"proc/meminfo": "MemTotal: 1000 kB\nMemAvailable: 600 kB\nHugePages_Total: 0\n"}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


def v2(folder, limit, usage):
    files = {"max": limit, "current": usage, "stat": "anon 5\ninactive_file 300\nactive_file 200\n"}
    return {f"sys/fs/cgroup/{folder}/memory.{name}": text for name, text in files.items()}


def v1(limit, usage):
    stat = "inactive_file 0\nactive_file 0\ntotal_inactive_file 300\ntotal_active_file 200\n"
    files = {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": stat}
    return {f"sys/fs/cgroup/memory/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("files", "spare"),
    [
        ({}, math.inf),
        (MACHINE, 500 * 1024),
        (MACHINE | {"proc/self/cgroup": "0::/\n"} | v2(".", "max", 4000), 500 * 1024),
        (MACHINE | {"proc/self/cgroup": "0::/\n"} | v2(".", 10_000, 4000), 5500),
        (
            MACHINE
            | {"proc/self/cgroup": "0::/job/step\n"}
            | v2("job", 10_000, 9000)
            | v2("job/step", "max", 1),
            500,
        ),
        (MACHINE | {"proc/self/cgroup": "5:cpu:/\n4:memory:/docker/id\n0::/\n"} | v1(10_000, 4000), 5500),
    ],
    ids=["not Linux", "a machine", "no limit", "a container", "a parent's limit", "cgroup v1"],
)
def test_the_tightest_limit_counts_less_a_tenth_and_the_page_cache_is_free(tmp_path, files, spare):
    write(tmp_path, files)
    assert spare_bytes(tmp_path) == spare


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports its limits")
def test_this_machine_has_a_limit():
    assert 0 < spare_bytes() < psutil.virtual_memory().total


SWAPPING = {"proc/meminfo": "MemTotal: 1000 kB\nSwapTotal: 2 kB\n", "proc/self/cgroup": "0::/\n"}


@pytest.mark.parametrize(
    ("files", "sizes"),
    [
        ({}, {}),
        (SWAPPING | v2(".", "max", 4000), {"node": 1002 * 1024}),
        (SWAPPING | v2(".", 10_000, 4000), {"node": 1002 * 1024, "cgroup": 12_048}),
        (
            SWAPPING | v2(".", 10_000, 4000) | {"sys/fs/cgroup/memory.swap.max": 0},
            {"node": 1002 * 1024, "cgroup": 10_000},
        ),
    ],
    ids=["not Linux", "no limit", "a container", "a container without swap"],
)
def test_a_capacity_includes_swap_and_what_is_in_use(tmp_path, files, sizes):
    write(tmp_path, files)
    assert {each.kind: each.size for each in capacities(tmp_path) if each.key} == sizes
