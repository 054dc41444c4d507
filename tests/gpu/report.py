"""`make test-gpu`: runs the tests in this folder, times one worker, and prints one table.

The exit status is that of the tests. A time that misses its target is shown, and fails nothing.
"""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from subprocess import PIPE, STDOUT
from xml.etree import ElementTree

import torch
from speed import speed_over_a_bare_loop

from support.gpu import DEVICE, SIMULATED, WORKERS

MOST_SECONDS = 900
FILES = {
    "test_one_gpu": "One GPU",
    "test_nccl": "NCCL between 2 and 3 processes",
    "test_sharded_weights": "Fully sharded weights over NCCL",
    "test_offload": "Optimizer state in host memory",
    "test_compute_timer": "Workers of unequal speed",
    "test_gpu_master_weights": "Master weights",
    "test_gpu_memory": "Models that the GPUs can't hold",
    "test_gpu_faults": "Dead peers, failing GPUs and wrong settings",
    "test_gpu_jobs": "The example jobs through a kill",
    "test_simulation": "Mistakes that the simulation catches",
}


def run_tests(arguments):
    """pytest's exit status, and its record of each test. Its output is shown only if something fails."""
    with tempfile.NamedTemporaryFile(suffix=".xml") as record:
        command = [sys.executable, "-m", "pytest", Path(__file__).parent, f"--junitxml={record.name}"]
        command += ["-o", "junit_family=legacy", "--timeout=120", *arguments]
        try:
            done = subprocess.run(command, stdout=PIPE, stderr=STDOUT, timeout=MOST_SECONDS, check=False)
        except subprocess.TimeoutExpired as hang:  # pytest can't interrupt a test that is inside a CUDA call
            sys.stdout.buffer.write(hang.stdout or b"")
            sys.exit(f"\nThe tests had not ended after {MOST_SECONDS} s.")
        if done.returncode:
            sys.stdout.buffer.write(done.stdout)
        text = Path(record.name).read_text()
    return done.returncode, list(ElementTree.fromstring(text).iter("testcase")) if text else []


def outcome(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def tally(cases):
    return ", ".join(f"{count} {name}" for name, count in Counter(map(outcome, cases)).items()) or "not run"


def longest(cases, name):
    seconds = [float(each.get("value")) for case in cases for each in case.iterfind(f".//*[@name='{name}']")]
    return f"{max(seconds):.2f} s" if seconds else "not measured"


def hardware():
    if SIMULATED:
        return "A SIMULATED GPU, since torch finds no CUDA device. Its times say nothing about a real one."
    count = torch.cuda.device_count()
    sharing = " The processes share." if count < WORKERS else ""
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{count} x {torch.cuda.get_device_name(DEVICE)}, torch {torch.__version__}, NCCL {nccl}.{sharing}"


def main():
    print(hardware(), flush=True)
    status, cases = run_tests(sys.argv[1:])
    kills = [case for case in cases if case.get("name").startswith("test_a_kill_ends_in_the_calm_runs_bits")]
    rows = [
        *(
            (title, tally(case for case in cases if case.get("classname").endswith(file)), "none fails")
            for file, title in FILES.items()
        ),
        ("A kill ends in the calm run's bits", tally(kills), "none fails"),
        ("Time lost to that kill, at most", longest(kills, "seconds_lost"), ""),
        ("From a peer's death until all survivors are free", longest(cases, "seconds_to_come_free"), "2 s"),
        (
            "One worker's speed over a bare loop's",
            "not run" if status else f"{speed_over_a_bare_loop():.2f}",
            "0.99",
        ),
    ]
    print()
    for check, result, target in [("Check", "Result", "Target"), *rows]:
        print(f"{check:<50}{result:<24}{target}".rstrip())
    return status


if __name__ == "__main__":
    sys.exit(main())
