"""A worker's process reuses the pages of the last step's gradients."""

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource, sys, threading
from raytrainer._worker.allocator import keep_freed_memory

def steps():
    for _ in range(10):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        gradients = [bytearray(16 << 20) for _ in range(8)]
        del gradients
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults)

if sys.argv[1:]:
    keep_freed_memory()
threading.Thread(target=steps).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_memory_that_a_step_freed_costs_the_next_no_page_faults():
    usual, tuned = (
        int(subprocess.check_output([sys.executable, "-c", SCRIPT, *flag])) for flag in ([], ["keep"])
    )
    assert tuned < usual / 10


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_a_threshold_from_the_environment_is_left_alone():
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
    faults = int(subprocess.check_output([sys.executable, "-c", SCRIPT, "keep"], env=environment))
    assert faults > 32  # Each of the 8 buffers is mapped anew, even if in huge pages.
