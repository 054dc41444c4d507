"""Finds the parameters that the loss depends on. The others never get a gradient or optimizer state."""

from collections.abc import Callable

import torch

from raytrainer._core.nested import leaves
from raytrainer._core.task_errors import is_out_of_memory
from raytrainer._engine.buffers import EvalBuffers
from raytrainer._engine.losses import Output
from raytrainer._engine.names import parameters_of
from raytrainer._engine.replica import Columns, Replica
from raytrainer._engine.task import overrides


def parameters_in_loss(replica: Replica, sample: Callable[[], Columns]) -> set[str]:
    """Run one forward pass that keeps no activations, and walk its graph. Where in doubt, leave a name out."""
    task = replica.task
    if overrides(type(task), "run_step"):  # It may minimize anything, and freeze anything first.
        return set()
    names = {id(parameter): name for name, parameter in parameters_of(task).items()}
    columns, buffers = sample(), EvalBuffers(task.eval())  # BatchNorm must learn nothing from the sample.
    try:
        replica.reseed("sample")
        with replica.autocast(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor):
            returned = task.compute_loss(replica.to_device(task.collate(columns)))
        output = Output.read(returned, replica.metric_templates, "compute_loss")
        terms = leaves([output.scalars[term] for term in output.minimized])
    except Exception as error:  # Any other error is reported by the first step, if it recurs there.
        trainable = {name for name, each in parameters_of(task).items() if each.requires_grad}
        return trainable if is_out_of_memory(error) else set()
    finally:
        buffers.undo()
    seen, waiting = set(), [term.grad_fn for term in terms if isinstance(term, torch.Tensor)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    found = {id(getattr(node, "variable", None)) for node in seen}
    return {name for key, name in names.items() if key in found}
