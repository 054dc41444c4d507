"""The simulated GPU catches the mistakes that it is there to catch."""

import weakref

import pytest
import torch
from torch.distributed import HashStore

import raytrainer as rt
from raytrainer._comm.group import Group
from raytrainer._comm.nccl import Communicator
from raytrainer._engine import batches
from support.gpu import DEVICE, needs_simulation, simulation
from support.tasks import Mlp, table

pytestmark = needs_simulation


def test_a_host_tensor_in_a_kernel_is_caught(on_gpu):
    class Forgetful(Mlp):
        def compute_loss(self, batch):
            return super().compute_loss({**batch, "x": batch["x"] * torch.ones(5)})

    with pytest.raises(rt.TaskError, match="Expected all tensors to be on the same device"):
        on_gpu(Forgetful, table())
    with pytest.raises(TypeError, match="can't convert sim:0 device type tensor to numpy"):
        torch.ones(1, device=DEVICE).numpy()


def test_a_host_tensor_in_a_collective_is_caught(on_gpu, plant):
    def reduce_a_host_copy(group, tensor, owner):
        return group._launch(lambda backend: backend.reduce(tensor.cpu(), owner), tensor.device)

    plant(lambda: setattr(Group, "reduce", reduce_a_host_copy))
    with pytest.raises(
        rt.TaskError, match="NCCL's reduce takes only dense, contiguous tensors on the device"
    ):
        on_gpu(Mlp, table(), workers=2, optimize="main")


@pytest.mark.parametrize("mistake", ["another collective", "another root", "another length"])
def test_collectives_that_do_not_match_are_caught(on_gpu, plant, mistake):
    def change():
        reduce = Group.reduce
        Group.reduce = {
            "another collective": Group.broadcast,
            "another root": lambda group, tensor, owner: reduce(group, tensor, 1 - owner),
            "another length": lambda group, tensor, owner: reduce(group, tensor[1:], owner),
        }[mistake]

    plant(lambda: None, [0])
    plant(change, [1])
    with pytest.raises(rt.TaskError, match="The ranks' collectives don't match"):
        on_gpu(Mlp, table(), workers=2, optimize="main")


def test_a_result_that_is_read_before_its_wait_is_caught(on_gpu, plant):
    plant(lambda: setattr(Communicator, "finish", lambda _, launch: launch.result()))
    with pytest.raises(rt.TaskError, match="a collective that it has not waited for"):
        on_gpu(Mlp, table(), workers=2)


def test_a_collectives_memory_is_not_reused_before_its_wait():
    """Otherwise a new tensor at the same address would pass for the collective's."""
    backend = simulation.nccl.ProcessGroupNCCL(HashStore(), 0, 1, simulation.nccl.ProcessGroupNCCL.Options())
    backend.eager_connect_single_device(DEVICE)
    tensor = torch.ones(4, device=DEVICE)
    memory, work = weakref.ref(tensor.untyped_storage().host), backend.broadcast(tensor, 0)
    del tensor
    assert work.done.wait(60)
    held = memory() is not None
    work.wait()
    backend.abort()
    assert held


def test_a_batch_that_is_read_before_its_upload_has_ended_is_caught(monkeypatch):
    monkeypatch.setattr(simulation.runtime.Stream, "wait_event", lambda *_: None)
    with pytest.raises(simulation.runtime.RuleError, match="upload on another stream"):
        batches.move(torch.ones(2), DEVICE).sum()


def test_a_norm_depends_on_how_its_input_is_aligned():
    view = torch.rand(9, device=DEVICE)[1:]
    assert view.norm().item() != view.clone().norm().item()
