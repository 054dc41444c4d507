"""Takes the state of optimizers and schedulers apart by name, and puts it back at any worker count."""

import copy
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch

from raytrainer._checkpoint.resume import Changes
from raytrainer._core.errors import TaskError
from raytrainer._core.state import Key, SavedState, State, Want, add_rows
from raytrainer._engine.batches import move
from raytrainer._engine.description import IMPLEMENTATION_CHOICES
from raytrainer._engine.introspection import is_dense, is_scalar
from raytrainer._engine.optim.named import NamedOptimizer
from raytrainer._engine.strategies.owners import Shard
from raytrainer._engine.strategies.replicated.owned_optimizers import OwnedOptimizers, laid_out_like

_LOCAL_SETTINGS = ("params", "param_names", *IMPLEMENTATION_CHOICES)
_TRAINING_WEIGHTS = "training_weights"


def owned_state(owned: OwnedOptimizers, named: NamedOptimizer) -> State:
    """What the optimizer holds for each shard that this worker owns."""
    state: State = {}
    by_position, positions = named.optimizer.state_dict().get("state", {}), _positions(named)
    for shard, target in owned.tensors.items():
        # A wrapper's `state_dict` gives the state of the optimizer inside it.
        fields = by_position.get(positions.get(id(target)), {})
        for field, value in fields.items():
            if shard.rows is not None and not _is_per_element(value, target) and not _is_one_number(value):
                raise TaskError(
                    f"{type(named.optimizer).__name__} declares shard_by='element', but its state {field!r} is neither "
                    "one number nor shaped like the parameter. Declare shard_by='tensor'."
                )
            _add(state, ("optimizer", named.name, shard.name, field), value, owned, shard)
    return state


def training_weights(owned: OwnedOptimizers, weights: Mapping[Shard, torch.Tensor]) -> State:
    """The weights that an optimizer's `eval()` has replaced in the model."""
    state: State = {}
    for shard, weight in weights.items():
        _add(state, (_TRAINING_WEIGHTS, shard.name), weight, owned, shard)
    return state


def shared_state(owned: OwnedOptimizers, named: NamedOptimizer) -> dict[str, Any]:
    """The state that belongs to no single parameter. In sharded mode it is the same on all workers."""
    whole = named.optimizer.state_dict()
    groups = [{k: v for k, v in group.items() if k not in _LOCAL_SETTINGS} for group in whole["param_groups"]]
    return {
        "updates": named.updates,
        "epochs": named.epochs,
        # Functions and other code among the settings come from configure_optimizers again.
        "groups": [{key: value for key, value in group.items() if not callable(value)} for group in groups],
        "counters": sorted(named.counters),
        "shared_state": {k: v for k, v in named.optimizer.state.items() if not isinstance(k, torch.Tensor)},
        "extras": {key: value for key, value in whole.items() if key not in ("state", "param_groups")},
        "attributes": {k: v for k, v in owned.changed_attributes(named).items() if is_scalar(v)},
        "scheduler": named.scheduler and named.scheduler.state_dict(),
    }


def restore(
    owned: OwnedOptimizers,
    named: NamedOptimizer,
    shared: dict[str, Any],
    saved: SavedState,
    changes: Changes,
) -> None:
    """All workers call this together."""
    changed = changes.optimizer(named.name)
    if not changes.optimizer_class(named.name):
        _restore_optimizer(owned, named, shared, saved, changes)
        if named.has_modes and saved.under(_TRAINING_WEIGHTS):
            owned.start_training([named], _read_training_weights(owned, named, saved))
    if changed:  # Replay the new schedule from the start. The next step adds the epochs.
        named.advance_to(updates=shared["updates"])
        for value in changes.monitored if named.follows_validation else ():
            named.scheduler.step(value)
    else:
        named.updates, named.epochs = shared["updates"], shared.get("epochs", 0)
        if named.scheduler is not None:
            named.scheduler.load_state_dict(shared["scheduler"])
    if named.follows_validation and changes.monitored_metric:
        named.scheduler.best, named.scheduler.num_bad_epochs = named.scheduler.mode_worse, 0


def _restore_optimizer(
    owned: OwnedOptimizers,
    named: NamedOptimizer,
    shared: dict[str, Any],
    saved: SavedState,
    changes: Changes,
) -> None:
    optimizer, by_position = named.optimizer, _read_owned_state(owned, named, saved)
    whole = optimizer.state_dict() | shared["extras"]
    # torch takes an array for a container, and fails to rebuild it.
    loadable = {
        at: {k: v for k, v in each.items() if not isinstance(v, np.ndarray)}
        for at, each in by_position.items()
    }
    whole["state"] = whole.get("state", {}) | shared["shared_state"] | loadable
    named.counters = set(shared.get("counters", ()))
    changed = changes.optimizer(named.name)
    for group, settings in zip(whole["param_groups"], shared["groups"], strict=not changed):
        group.update({key: value for key, value in settings.items() if not changed or key in named.counters})

    def load_without(positions: Set[int]) -> None:
        optimizer.load_state_dict(whole | {"state": _without(whole["state"], positions)})
        vars(optimizer).update(shared.get("attributes", {}))
        _undo_casts(named, _without(by_position, positions), new_types=changes.weight_types)

    with owned.masters_in_place([named]):
        owned.placement.load(named, load_without)


def _without(state: Mapping[Any, Any], positions: Set[int]) -> dict[Any, Any]:
    return {key: value for key, value in state.items() if key not in positions}


def _undo_casts(
    named: NamedOptimizer, by_position: Mapping[int, Mapping[Any, Any]], *, new_types: bool
) -> None:
    """Put back what `load_state_dict` has altered: it casts tensors to their parameter's type, and garbles text."""
    loaded, parameters = named.optimizer.state_dict().get("state", {}), named.parameters
    for position, fields in by_position.items():
        live = loaded.get(position, {})
        for field, value in fields.items():
            if not isinstance(value, torch.Tensor):
                if not isinstance(value, int | float):
                    live[field] = move(value, parameters[position].device)
            elif field in live and value.dtype != live[field].dtype and not (new_types and named.is_builtin):
                live[field] = value.to(live[field].device)


def _read_owned_state(
    owned: OwnedOptimizers, named: NamedOptimizer, saved: SavedState
) -> dict[int, dict[Any, Any]]:
    """By position among the optimizer's parameters, as `load_state_dict` wants it."""
    positions = _positions(named)
    fields: list[tuple[torch.Tensor, Want, bool]] = []
    for shard, target in owned.tensors.items():
        shape = owned.parameter(shard.name).shape
        if id(target) in positions and saved.shape(("model", shard.name)) in (None, shape):
            for key in saved.under("optimizer", named.name, shard.name):
                per_element = saved.shape(key) == shape
                fields.append((target, (key, shard.rows if per_element else None), per_element))
    values = saved.fetch([want for _, want, _ in fields])
    state: dict[int, dict[Any, Any]] = {}
    for tensor, want, per_element in fields:
        # Slices of one tensor each need a step counter of their own. A save defers no view, so `detach` drops the base.
        value = laid_out_like(tensor, values[want]).detach() if per_element else copy.deepcopy(values[want])
        state.setdefault(positions[id(tensor)], {})[want[0][-1]] = value
    return state


def _read_training_weights(
    owned: OwnedOptimizers, named: NamedOptimizer, saved: SavedState
) -> dict[Shard, torch.Tensor]:
    wanted: dict[Shard, Want] = {
        shard: (key, shard.rows)
        for shard in owned.owned_of([named])
        if saved.shape(key := (_TRAINING_WEIGHTS, shard.name)) == owned.parameter(shard.name).shape
    }
    values = saved.fetch(list(wanted.values()))
    return {shard: values[want] for shard, want in wanted.items()}


def _add(state: State, key: Key, value: Any, owned: OwnedOptimizers, shard: Shard) -> None:
    if _is_per_element(value, owned.tensors[shard]):
        add_rows(state, key, value, shard.first_row, len(owned.parameter(shard.name)))
    elif shard.first_row == 0:
        state[key] = value


def _positions(named: NamedOptimizer) -> dict[int | None, int]:
    return {id(parameter): index for index, parameter in enumerate(named.parameters)}


def _is_per_element(value: Any, target: torch.Tensor) -> bool:
    return is_dense(value) and value.ndim > 0 and value.shape == target.shape


def _is_one_number(value: Any) -> bool:
    return is_scalar(value) or (is_dense(value) and value.numel() == 1)
