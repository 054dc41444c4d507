"""Takes an engine's state apart by name, and puts it back at any worker count."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from raytrainer._core import codec
from raytrainer._core.errors import TaskError
from raytrainer._core.state import (
    MODULE_VERSIONS,
    RESIZED_BUFFERS,
    Alias,
    Changes,
    Rows,
    SavedState,
    State,
    fetch_whole,
)
from raytrainer._engine.checksums import checksums, differing
from raytrainer._engine.engine import Engine
from raytrainer._engine.introspection import is_dense
from raytrainer._engine.loss_scaler import REMEDY, LossScalerState
from raytrainer._engine.names import by_plain_name, parameters_of, plain_name, weights_of
from raytrainer._engine.side_effects import digest_of
from raytrainer._engine.strategies.replicated import optimizer_state
from raytrainer._engine.strategies.replicated.owners import Ownable, assign_owners
from raytrainer._engine.weights import load_weights


@contextmanager
def captured(engine: Engine) -> Iterator[State]:
    """This worker's part of the state, as live tensors to copy. All workers call this together."""
    with engine.optimizers.evaluating() as replaced:
        yield _capture(engine) | optimizer_state.training_weights(engine.optimizers, replaced)
    if spoiled := engine.spoiled_weights():
        raise TaskError(f"An update left {spoiled[0]} not finite, so this state was not saved. {REMEDY}")


def check_savable(engine: Engine) -> list[str]:
    """Find state that no checkpoint can hold early, and return warnings. All workers call this together."""
    for key, value in _capture(engine).items():
        if not isinstance(value, Rows | Alias):
            codec.encode(value, {}, "/".join(map(str, key)))
    return _check_optimizers_agree(engine)


def check_replicas(engine: Engine) -> None:
    """Each worker saves a share of the weights, so their copies must be the same."""
    if engine.group.size == 1:
        return
    digests: dict[str, float | str] = {
        **checksums(weights_of(engine.task), engine.group),
        **engine.side_effects.extra_state_digests(),
    }
    if drifted := differing(digests, engine.group):
        raise TaskError(
            f"The workers' copies of {', '.join(drifted[:5])} differ, so this state was not saved. Something "
            "outside the optimizer writes to them, such as a forward pass. Make such changes in run_step, "
            "after step.minimize, where all workers make them alike."
        )
    _check_optimizers_agree(engine)


def restore(engine: Engine, saved: SavedState, changes: Changes) -> None:
    """Load in place. Where an accepted change is among `changes`, the new task's side wins."""
    same_model = not changes.affect("model.")
    load_weights(engine.task, saved, strict=same_model)
    metrics = sorted(saved.under("metrics"))[engine.group.rank :: engine.group.size]
    values = fetch_whole(saved, [*saved.under("trainer"), *saved.under("schedule"), *metrics])
    for slot in engine.optimizers.slots.values():
        if shared := values.get(("schedule", slot.name)):
            optimizer_state.restore(engine.optimizers, slot, shared, saved, changes)
    engine.loss_scaler.state = LossScalerState(**values["trainer", "guard"])
    for key in metrics:
        engine.train_metrics.inherit(values[key])
    if same_model:  # run_step may have changed these since the start
        frozen = set(values["trainer", "frozen"])
        for name, parameter in parameters_of(engine.task).items():
            parameter.requires_grad_(name not in frozen)
        engine.side_effects.load_attributes(values.get(("trainer", "attributes"), {}))


def _capture(engine: Engine) -> State:
    engine.side_effects.check_structure()
    engine.optimizers.check_groups()
    engine.optimizers.check_parameters(engine.task)
    rank = engine.group.rank
    weights = engine.task.state_dict()
    # In main mode rank 0 has all the optimizer state to copy, so the others store the weights.
    ranks = range(engine.group.size)
    storers = ranks if engine.sharded else ranks[1:] or ranks
    state = _share_of_weights(by_plain_name(weights), rank, storers)
    for slot in engine.optimizers.slots.values():
        state |= optimizer_state.owned_state(engine.optimizers, slot)
        if rank == 0:
            state["schedule", slot.name] = optimizer_state.shared_state(engine.optimizers, slot)
    state["metrics", rank] = engine.train_metrics.partials()
    if rank == 0:
        state["trainer", "guard"] = asdict(engine.loss_scaler.state)
        state["trainer", "frozen"] = [
            name for name, p in parameters_of(engine.task).items() if not p.requires_grad
        ]
        state["trainer", "attributes"] = engine.side_effects.attributes()
        state[RESIZED_BUFFERS] = list(map(plain_name, engine.buffers.resized()))
        state[MODULE_VERSIONS] = by_plain_name(getattr(weights, "_metadata", {}))
    return state


def _check_optimizers_agree(engine: Engine) -> list[str]:
    """`shard_by` is a promise that the user makes, and this much of it can be checked. Returns warnings."""
    warnings = []
    for slot in engine.optimizers.slots.values() if engine.sharded and engine.group.size > 1 else ():
        if slot.is_torchs:
            continue
        shared = optimizer_state.shared_state(engine.optimizers, slot)
        parts = differing({part: digest_of(value, part) for part, value in shared.items()}, engine.group)
        problem = (
            f"{type(slot.optimizer).__name__} declares shard_by, but its {{}} depend on which tensors a worker "
            "updates. Use Cluster(optimize='main')"
        )
        if set(parts) - {"attributes", "counters"}:
            raise TaskError(problem.format("parameter groups") + ".")
        if "attributes" in parts:
            warnings.append(problem.format("attributes") + " if the result depends on them.")
    return warnings


def _share_of_weights(weights: dict[str, Any], rank: int, storers: range) -> State:
    """All replicas are equal, so any worker can store any of the weights."""
    values: dict[str, Any] = {}
    first_name: dict[Any, str] = {}
    for name, value in weights.items():
        if is_dense(value) and value.numel():
            twin = first_name.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), name)
            value = value if twin == name else Alias(("model", twin))
        values[name] = value
    ownables = [
        Ownable(k, tuple(v.shape), True) if is_dense(v) else Ownable(k, ()) for k, v in values.items()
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
