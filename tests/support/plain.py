"""The reference: a plain one-process torch loop, and ways to compare a run with it."""

import os
import signal
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import raytrainer as rt


def tensors(table):
    return {name: torch.as_tensor(np.array(table[name].to_pylist())) for name in table.column_names}


@dataclass
class Plain:
    task: rt.Task
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    rates: list = field(default_factory=list)


def plain_loop(make_task, table, *, batch_size=12, epochs=2, clip=None, skip=(), device="cpu"):
    """Whole batches in the table's order, with no micro-batches. Steps in `skip` are left out."""
    plain = Plain(make_task().to(device))
    task, batches = (
        plain.task,
        [table.slice(at, batch_size) for at in range(0, len(table), batch_size)] * epochs,
    )
    configured = task.configure_optimizers(len(batches))
    optimizer, scheduler = configured if isinstance(configured, tuple) else (configured, None)
    for step, rows in enumerate(batches, start=1):
        if step in skip:
            continue
        task.zero_grad()
        loss = task.compute_loss({name: column.to(device) for name, column in tensors(rows).items()})
        if isinstance(loss, dict):
            loss = loss["loss"] if "loss" in loss else sum(loss.values())
        loss.backward()
        gradients = [p.grad.to_dense().flatten() for p in task.parameters() if p.grad is not None]
        plain.norms.append(torch.cat(gradients).norm().item())
        if clip:
            torch.nn.utils.clip_grad_norm_(task.parameters(), clip)
        plain.losses.append(loss.item())
        plain.rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if scheduler:
            scheduler.step()
    return plain


def curve(result, key):
    return [point["value"] for point in result.history.to_pylist() if point["key"] == key]


def computed_points(result):
    """The history, less what depends on the cluster."""
    points = [point for point in result.history.to_pylist() if not point["key"].startswith("perf/")]
    by_place = {(point["step"], point["epoch"], point["key"]): point["value"] for point in points}
    assert len(by_place) == len(points), "a key was recorded twice at one step"
    return by_place


def weights(make_task, checkpoint):
    return rt.load(make_task, checkpoint).state_dict()


def assert_matches_plain(result, make_task, plain, tolerance=1e-9):
    expected = {name: value.cpu() for name, value in plain.task.state_dict().items()}
    torch.testing.assert_close(dict(weights(make_task, result.checkpoint)), expected, atol=tolerance, rtol=0)
    assert curve(result, "train/loss") == pytest.approx(plain.losses, abs=tolerance)
    assert curve(result, "train/grad_norm") == pytest.approx(plain.norms, abs=tolerance)


def assert_same_run(result, expected, make_task, tolerance=1e-9):
    assert (result.steps, result.epochs, result.reason) == (expected.steps, expected.epochs, expected.reason)
    assert computed_points(result) == pytest.approx(computed_points(expected), abs=tolerance, rel=0)
    assert (result.best_checkpoint is None) == (expected.best_checkpoint is None)
    for ours, theirs in [
        (result.checkpoint, expected.checkpoint),
        (result.best_checkpoint, expected.best_checkpoint),
    ]:
        if theirs:
            torch.testing.assert_close(
                weights(make_task, ours), weights(make_task, theirs), atol=tolerance, rtol=0
            )


def signal_at(step, number=signal.SIGTERM):
    """A callback that sends this process a real signal."""

    def send(event):
        if isinstance(event, rt.events.StepEnded) and event.step == step:
            os.kill(os.getpid(), number)

    return send


def interrupted(fit, step, *args, callbacks=(), **settings):
    with pytest.raises(rt.Interrupted) as stopped:
        fit(*args, callbacks=[*callbacks, signal_at(step)], **settings)
    return stopped.value.result
