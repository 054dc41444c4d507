"""The check of a GPU's capacity."""

from functools import partial

import pytest
import torch

import raytrainer as rt
from support.blocks import Blocks
from support.gpu import SIMULATED, simulation
from support.memory import least_for
from support.pool import Fault
from support.tasks import table


def cap_gpu(size):
    if SIMULATED:
        simulation.runtime.gpu.total_memory = size
    else:
        torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties().total_memory)


def test_a_model_that_the_gpu_cant_hold_is_refused_with_the_flag_to_try(on_gpu, plant):
    task = partial(Blocks, depth=60)
    plant(partial(cap_gpu, least_for(task(), "sharded", 1) * 0.9), [0])
    with pytest.raises(rt.ClusterError, match=r"its GPU has .*--cluster.offload-optimizer"):
        on_gpu(task, table(), workers=1)


@pytest.mark.skipif(not SIMULATED, reason="a real GPU would need room for activations too")
def test_a_survivor_whose_gpu_is_too_small_waits(on_gpu, fit, plant):
    plant(partial(cap_gpu, least_for(Blocks(), "sharded", 2)), [0])
    result = on_gpu(Blocks, table(), steps=2, workers=(1, 2), faults=[Fault(4, "kill", (1,))])
    assert [count for count, reason in fit.worker_group.waits if "its GPU has" in reason] == [2]
    assert result.recoveries[0].workers_after == 2
