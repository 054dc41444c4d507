"""The reference for master weights: a plain torch loop that keeps float32 copies of a bfloat16 model."""

import torch

from raytrainer._engine.optim.named import read_optimizers
from support.plain import Plain, tensors

SETTINGS = {"precision": "bf16", "master_weights": True}


def is_trained_matrix(name, parameter):
    return parameter.requires_grad and parameter.ndim > 1


def master_loop(make_task, table, *, factors=None, rounds=is_trained_matrix, after_step=None, device="cpu"):
    """One pass in steps of 12 rows. The gradients of four micro-batches are added in pairs, as `bitwise` does.

    `factors` scales each step's gradient. `after_step` gets the float32 task.
    """
    plain, model = Plain(make_task().to(device)), make_task().to(device)
    pairs = list(zip(model.parameters(), plain.task.parameters(), strict=True))
    for name, parameter in model.named_parameters():
        if rounds(name, parameter):
            parameter.data = parameter.detach().bfloat16()
    plain.task.float()
    optimizers = [each.optimizer for each in read_optimizers(plain.task.configure_optimizers(None)).values()]
    _switch(optimizers, "train")
    for step, start in enumerate(range(0, len(table), 12)):
        for weight, master in pairs:
            weight.detach().copy_(master.detach())
        parts = [_gradients(model, table.slice(start + at, 3), device) for at in range(0, 12, 3)]
        for (_, master), (a, b, c, d) in zip(pairs, zip(*parts, strict=True), strict=True):
            master.grad = None if a is None else ((a + b) + (c + d)).float()
        gradients = [master.grad for _, master in pairs if master.grad is not None]
        plain.norms.append(torch.cat([each.cpu().flatten() for each in gradients]).double().norm().item())
        for gradient in gradients if factors else ():
            gradient.mul_(factors[step])
        for optimizer in optimizers:
            optimizer.step()
        if after_step:
            with torch.no_grad():
                after_step(plain.task)
    _switch(optimizers, "eval")
    return plain


def _gradients(model, rows, device):
    model.zero_grad()
    with torch.autocast(torch.device(device).type, torch.bfloat16, cache_enabled=False):
        loss = model.compute_loss({name: column.to(device) for name, column in tensors(rows).items()})
    (loss / 4).backward()
    return [each.grad for each in model.parameters()]


def _switch(optimizers, mode):
    for optimizer in optimizers:
        getattr(optimizer, mode, lambda: None)()
