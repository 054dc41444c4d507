"""Takes an engine's state apart by name, and puts it back at any worker count."""

import copy
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from raytrainer import _codec
from raytrainer._engine.description import IMPLEMENTATION_CHOICES
from raytrainer._engine.engine import Engine
from raytrainer._engine.guard import GuardState
from raytrainer._engine.losses import to_floats
from raytrainer._engine.names import parameters_of, plain_name, weights_of
from raytrainer._engine.optimizer_kinds import Slot
from raytrainer._engine.optimizers import Optimizers, laid_out_like
from raytrainer._engine.owners import Ownable, assign_owners
from raytrainer._errors import CheckpointError, TaskError
from raytrainer._state import MODULE_VERSIONS, Alias, Rows, SavedState, State, Want, fetch_whole

_OF_THIS_WORKER = ("params", "param_names", *IMPLEMENTATION_CHOICES)
_LEAST_CHUNK_BYTES, _MOST_CHUNKS = 1 << 20, 16


def capture(engine: Engine) -> State:
    """This worker's part of the state. It refers to live tensors: copy it before the next step."""
    rank = engine.group.rank
    weights = engine.task.state_dict()
    # In main mode rank 0 has all the optimizer state to copy, so the others store the weights.
    ranks = range(engine.group.size)
    storers = ranks if engine.sharded else ranks[1:] or ranks
    state = _share_of_weights(_by_plain_name(weights), rank, storers)
    for slot in engine.optimizers.slots.values():
        state |= _owned_state(engine.optimizers, slot)
        if rank == 0:
            state["schedule", slot.name] = _schedule_of(slot)
    state["metrics", rank] = engine.train_metrics.partials()
    if rank == 0:
        state["trainer", "guard"] = asdict(engine.guard.state)
        state["trainer", "frozen"] = [
            name for name, p in parameters_of(engine.task).items() if not p.requires_grad
        ]
        state[MODULE_VERSIONS] = _by_plain_name(getattr(weights, "_metadata", {}))
    return state


def check_savable(engine: Engine) -> None:
    """Find state that no checkpoint can hold before step 1, not at the first save."""
    for key, value in capture(engine).items():
        if not isinstance(value, Rows | Alias):
            _codec.encode(value, {}, "/".join(map(str, key)))


def check_replicas(engine: Engine) -> None:
    """Replicas drift unseen where a forward pass writes weights, as Embedding(max_norm=...) does."""
    if engine.group.size == 1:
        return
    tensors = {k: v for k, v in weights_of(engine.task).items() if _is_dense(v) and v.numel()}
    first, *others = engine.group.share(to_floats([_checksum(tensor) for tensor in tensors.values()]))
    drifted = [name for at, name in enumerate(tensors) if any(other[at] != first[at] for other in others)]
    if drifted:
        raise TaskError(
            f"The workers' copies of {', '.join(drifted[:5])} differ, so this state was not saved. Something "
            "outside the optimizer writes to them, such as Embedding(max_norm=...) or a forward pass. "
            "Make such changes in run_step, after step.minimize, where all workers make them alike."
        )


def restore(engine: Engine, saved: SavedState, changes: Collection[str] = ()) -> None:
    """Load in place. Where an accepted change is among `changes`, the new task's side wins."""
    same_model = not any(name.startswith("model.") for name in changes)
    load_weights(engine.task, saved, strict=same_model)
    metrics = sorted(saved.under("metrics"))[engine.group.rank :: engine.group.size]
    values = fetch_whole(saved, [*saved.under("trainer"), *saved.under("schedule"), *metrics])
    for slot in engine.optimizers.slots.values():
        if schedule := values.get(("schedule", slot.name)):
            changed = [name for name in changes if name.startswith(f"optimizer.{slot.name}.")]
            _restore_slot(engine.optimizers, slot, schedule, saved, changed)
    engine.guard.state = GuardState(**values["trainer", "guard"])
    for key in metrics:
        engine.train_metrics.inherit(values[key])
    frozen = set(values["trainer", "frozen"])  # run_step may have frozen or thawed some since the start
    for name, parameter in parameters_of(engine.task).items() if same_model else ():
        parameter.requires_grad_(name not in frozen)


def load_weights(task: nn.Module, saved: SavedState, strict: bool = True) -> None:
    own = task.state_dict(keep_vars=True)
    current, stored = _by_plain_name(own), [str(key[-1]) for key in saved.under("model")]
    misfits = dict.fromkeys(current.keys() - set(stored), "is not in the checkpoint")
    for name in stored:
        shape = saved.shape(("model", name))
        if name not in current:
            misfits[name] = "is not in the task"
        elif _is_sized(name, current[name]) and shape not in (None, current[name].shape):
            misfits[name] = (
                f"has shape {shape} in the checkpoint and {tuple(current[name].shape)} in the task"
            )
    if misfits and strict:
        listed = "".join(f"\n  {name} {misfits[name]}" for name in sorted(misfits)[:10])
        raise CheckpointError(
            f"The checkpoint does not fit {type(task).__name__}. Build the task as it was trained, or load "
            f"what fits into a run with Run(initial_weights=..., allow_changes=['model']).{listed}"
        )
    fitting = [name for name in stored if name not in misfits]
    values = fetch_whole(saved, [MODULE_VERSIONS, *(("model", name) for name in fitting)])
    own_name, versions = {plain_name(name): name for name in own}, values[MODULE_VERSIONS] or {}
    weights: Any = OrderedDict((own_name[name], values["model", name]) for name in fitting)
    weights._metadata = {path: versions.get(plain_name(path), {}) for path in getattr(own, "_metadata", ())}
    task.load_state_dict(weights, strict=strict)


def _by_plain_name(values: dict[str, Any]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in values.items()}


def _share_of_weights(weights: dict[str, Any], rank: int, storers: range) -> State:
    """All replicas are equal, so any worker can store any of the weights."""
    values: dict[str, Any] = {}
    first_name: dict[Any, str] = {}
    for name, value in weights.items():
        if _is_dense(value) and value.numel():
            twin = first_name.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), name)
            value = value if twin == name else Alias(("model", twin))
        values[name] = value
    ownables = [
        Ownable(k, tuple(v.shape), True) if _is_dense(v) else Ownable(k, ()) for k, v in values.items()
    ]
    state: State = {}
    for shard in assign_owners(ownables, len(storers)):
        if storers[shard.owner] == rank:
            value = values[shard.name]
            if shard.rows is None:
                state["model", shard.name] = value
            else:
                state.setdefault(("model", shard.name), Rows(len(value))).parts[shard.rows.start] = shard.of(
                    value
                )
    return state


def _owned_state(optimizers: Optimizers, slot: Slot) -> State:
    state: State = {}
    for shard, target in optimizers.owned.items():
        for field, value in slot.optimizer.state.get(target, {}).items():
            key = ("optimizer", slot.name, shard.name, field)
            per_element = _is_dense(value) and value.ndim and value.shape == target.shape
            if per_element and (shard.rows is not None or value.nbytes >= 2 * _LEAST_CHUNK_BYTES):
                rows = state.setdefault(key, Rows(len(optimizers.parameter(shard.name))))
                rows.parts.update(_chunks(value, shard.rows.start if shard.rows else 0))
            elif shard.rows is None or shard.rows.start == 0:
                state[key] = value
    return state


def _chunks(tensor: torch.Tensor, first_row: int) -> dict[int, torch.Tensor]:
    """A chunk is read whole, so a worker that later owns a few rows must not find them in one large one."""
    count = max(1, min(_MOST_CHUNKS, tensor.nbytes // _LEAST_CHUNK_BYTES))
    rows = -(-len(tensor) // count)
    return {first_row + start: tensor[start : start + rows] for start in range(0, len(tensor), rows)}


def _schedule_of(slot: Slot) -> dict[str, Any]:
    whole = slot.optimizer.state_dict()
    groups = [{k: v for k, v in group.items() if k not in _OF_THIS_WORKER} for group in whole["param_groups"]]
    return {
        "updates": slot.updates,
        # Functions and other code among the settings come from configure_optimizers again.
        "groups": [{key: value for key, value in group.items() if not callable(value)} for group in groups],
        "shared_state": {k: v for k, v in slot.optimizer.state.items() if not isinstance(k, torch.Tensor)},
        "extras": {key: value for key, value in whole.items() if key not in ("state", "param_groups")},
        "scheduler": slot.scheduler and slot.scheduler.state_dict(),
    }


def _restore_slot(
    optimizers: Optimizers, slot: Slot, schedule: dict[str, Any], saved: SavedState, changes: list[str]
) -> None:
    slot.updates = schedule["updates"]
    if f"optimizer.{slot.name}.class" not in changes:
        whole = slot.optimizer.state_dict() | schedule["extras"]
        whole["state"] |= schedule["shared_state"] | _read_owned_state(optimizers, slot, saved)
        if not changes:
            for group, settings in zip(whole["param_groups"], schedule["groups"], strict=True):
                group.update(settings)
        slot.optimizer.load_state_dict(whole)
    if changes:  # the new schedule, as if it had run from the start
        for _ in range(slot.updates if slot.scheduler else 0):
            optimizers.tick(slot)
    elif slot.scheduler is not None:
        slot.scheduler.load_state_dict(schedule["scheduler"])


def _read_owned_state(optimizers: Optimizers, slot: Slot, saved: SavedState) -> dict[int, dict[Any, Any]]:
    """By position among the optimizer's parameters, as `load_state_dict` wants it."""
    position = {id(parameter): index for index, parameter in enumerate(slot.parameters)}
    fields: list[tuple[torch.Tensor, Want, bool]] = []
    for shard, target in optimizers.owned.items():
        shape = optimizers.parameter(shard.name).shape
        if id(target) in position and saved.shape(("model", shard.name)) in (None, shape):
            for key in saved.under("optimizer", slot.name, shard.name):
                per_element = saved.shape(key) == shape
                fields.append((target, (key, shard.rows if per_element else None), per_element))
    values = saved.fetch([want for _, want, _ in fields])
    state: dict[int, dict[Any, Any]] = {}
    for tensor, want, per_element in fields:
        # Slices of one tensor each need a step counter of their own.
        value = laid_out_like(tensor, values[want]) if per_element else copy.deepcopy(values[want])
        state.setdefault(position[id(tensor)], {})[want[0][-1]] = value
    return state


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _is_sized(name: str, value: Any) -> bool:
    return _is_dense(value) and not nn.parameter.is_lazy(value) and not name.endswith("_extra_state")


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The bits as integers, added with wrap-around, so the order of additions doesn't matter."""
    words = (
        tensor.detach().reshape(-1).contiguous().view(torch.int32 if tensor.itemsize >= 4 else torch.uint8)
    )
    return words.sum(dtype=torch.int32)
