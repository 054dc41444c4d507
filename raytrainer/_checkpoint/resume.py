"""What decides a run's result, as JSON values by name, and whether a resume may differ in them."""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields
from typing import Any

import torch

from raytrainer._core.errors import ConfigError
from raytrainer._core.secrets import redact_param
from raytrainer._core.settings import Interval, Plan, Run
from raytrainer._data.feed import SEED_IT
from raytrainer._data.training_schema import without_notes

Facts = dict[str, Any]
LIMITS = ("plan.epochs", "plan.steps")
_MOST_SHOWN = 12


def facts_of_settings(plan: Plan, run: Run) -> Facts:
    settings = asdict(plan) | {
        "micro_batch_size": plan.micro_batch_size or plan.batch_size,
        "clip_grad_norm": _plain(plan.clip_grad_norm),
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
    }
    del settings["shuffle_window"]  # the one that counts is known once the data is open
    params = {f"params.{name}": value for name, value in _flatten(run.params).items()}
    return {f"plan.{name}": value for name, value in settings.items()} | params


def facts_of_validation(run: Run, steers_training: bool) -> Facts:
    """Where a plateau scheduler or early stopping reads validation, its settings are part of the plan."""
    if not steers_training:
        return {}
    every = Interval.parse(run.validate_every)
    if every.unit == "seconds":
        raise ConfigError(
            f"Run.validate_every is {run.validate_every!r}, but early stopping or ReduceLROnPlateau reads "
            "validation, so the machine's speed would change the result. Count in steps or epochs."
        )
    return {
        "plan.validation": {"every": f"{every.count} {every.unit}", "monitor": run.monitor, "mode": run.mode}
    }


def check_changes(before: Facts, now: Facts, allowed: Collection[str], name: str) -> list[str]:
    """The names of the facts that changed. Raises for any that the user hasn't accepted."""
    changes = {key: text for key in before | now if (text := _difference(key, before, now))}
    refused = [key for key in changes if not any(f"{key}.".startswith(f"{each}.") for each in allowed)]
    if not refused:
        return list(changes)
    lines = [f"  {key}: {changes[key]}" for key in refused[:_MOST_SHOWN]]
    if len(refused) > _MOST_SHOWN:
        lines.append(f"  and {len(refused) - _MOST_SHOWN} more")
    if any(".scheduler" in key for key in refused) and has_grown(before, now):
        lines.append("The schedule was built from the old number of steps, so a longer run has another one.")
    if "data.train" in refused and now["data.train"].get("read") == "every epoch":
        lines.append(f"A lazy data set is known by its columns and leading rows. {SEED_IT}")
    names = sorted({key if key.startswith("plan.") else key.partition(".")[0] for key in refused})
    raise ConfigError(
        f"The run {name!r} was saved with other settings, and going on would change what it computes:\n"
        + "\n".join(lines)
        + f"\nUndo the change, choose another Run.name, or accept it with Run(allow_changes={names})."
    )


def resume_remedy(advice: str) -> str:
    """What else it takes to follow advice that names fields of the plan, in a run that has checkpoints."""
    named = re.findall(r"\bPlan[.(](\w+)", advice)
    names = [
        f"plan.{each.name}"
        for each in fields(Plan)
        if each.name in named and f"plan.{each.name}" not in LIMITS
    ]
    names += ["optimizer"] * ("lower the learning rate" in advice)
    if not names:
        return ""
    return f" This run has checkpoints, so accept such a change with Run(allow_changes={names})."


def has_grown(before: Facts, now: Facts) -> bool:
    return any(before[key] != now[key] and _is_no_shorter(now[key], before[key]) for key in LIMITS)


def _is_no_shorter(limit: int | None, other: int | None) -> bool:
    return limit is None or (other is not None and limit >= other)


def _difference(key: str, before: Facts, now: Facts) -> str | None:
    if key not in before or key not in now:
        if key.startswith("plan."):  # a setting of another release, or validation that nothing reads
            return None
        return f"is new: {_shown(now[key])}" if key in now else f"is gone: {_shown(before[key])}"
    old, new = before[key], now[key]
    if isinstance(old, dict) and isinstance(new, dict):
        changed = [k for k in without_notes(old) if old[k] != new.get(k, old[k])]
        parts = [f"{k} was {_shown(old[k])}, is now {_shown(new[k])}" for k in changed]
        more = [f"and {len(parts) - _MOST_SHOWN} more"] * (len(parts) > _MOST_SHOWN)
        return "; ".join(parts[:_MOST_SHOWN] + more)
    if old == new or (key in LIMITS and _is_no_shorter(new, old)):
        return None
    return f"was {_shown(old)}, is now {_shown(new)}"


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")
    return text if len(text) <= 100 else f"{text[:97]}..."


def _flatten(params: Mapping[Any, Any], prefix: str = "") -> Facts:
    flat: Facts = {}
    for name, value in params.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = redact_param(str(name), _plain(value))
    return flat


def _plain(value: Any) -> Any:
    """A value that survives JSON, and is the same in every process."""
    if getattr(value, "shape", None) is not None and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return _flatten(value)
    if isinstance(value, list | tuple):
        return [redact_param("", _plain(item)) for item in value]
    if isinstance(value, set | frozenset):
        return _plain(sorted(value, key=str))
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
