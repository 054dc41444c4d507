"""All rules for what a resume accepts. It compares the run's fingerprint with the checkpoint's."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from raytrainer._checkpoint.fingerprint import IMPLIED, LIMITS, RunFingerprint
from raytrainer._checkpoint.format import Checkpoint
from raytrainer._core.errors import CheckpointError, ConfigError
from raytrainer._core.settings import Plan
from raytrainer._data.feed import SEED_IT
from raytrainer._data.order import ORDER_VERSION
from raytrainer._data.training_schema import without_notes

SETTINGS = ("plan.", "params.")
SETTINGS_AND_DATA = (*SETTINGS, "data.")
"""The parts of a fingerprint that are known before any worker has built the task."""
_MAX_SHOWN = 12


@dataclass(frozen=True)
class Changes:
    """The accepted differences between a run and the checkpoint that it goes on from."""

    names: Sequence[str] = ()
    """The fingerprint's entries that differ."""
    is_longer: bool = False
    """Whether the plan has more steps or epochs, which is always accepted."""
    monitored_metric: bool = False
    """Whether the monitored values from here on can't be compared with the earlier ones."""
    monitored: Sequence[float] = ()
    """The monitored value at each scheduled validation so far, which a new plateau scheduler replays."""

    @property
    def model(self) -> bool:
        return any(name.startswith("model.") for name in self.names)

    @property
    def weight_types(self) -> bool:
        """Whether the optimizers may now update weights of another type."""
        return self.model or "plan.master_weights" in self.names

    @property
    def validation_sets(self) -> tuple[str, ...]:
        """The metric prefixes of the validation sets whose data has changed."""
        return tuple(f"{name.removeprefix('data.')}/" for name in self.names if name.startswith("data.valid"))

    def optimizer(self, name: str) -> bool:
        """Whether anything about this optimizer or its scheduler has changed."""
        return any(each.startswith(f"optimizer.{name}.") for each in self.names)

    def optimizer_class(self, name: str) -> bool:
        return f"optimizer.{name}.class" in self.names


@dataclass(frozen=True)
class ResumePolicy:
    """Interprets `Run.allow_changes`."""

    allowed: Sequence[str]

    @property
    def needs_all_initial_weights(self) -> bool:
        """Whether `Run.initial_weights` must fit the task exactly."""
        return "model" not in self.allowed

    @property
    def accepts_other_rows(self) -> bool:
        """Whether a lazy data set may give other rows when it runs again."""
        return self._accepts("data.train")

    def check(self, checkpoint: Checkpoint, now: RunFingerprint, parts: tuple[str, ...] = ("",)) -> Changes:
        """Compare `now` with these parts of the checkpoint's fingerprint. Raises for a change that isn't accepted."""
        manifest = checkpoint.manifest
        if manifest["order_version"] > ORDER_VERSION:
            raise CheckpointError(
                f"{checkpoint.folder} follows a newer order of rows than this one. Upgrade raytrainer."
            )
        stored = IMPLIED | manifest["facts"]
        before = {key: value for key, value in stored.items() if key.startswith(parts)}
        differences = {key: text for key in before | now if (text := _difference(key, before, now))}
        if refused := {key: text for key, text in differences.items() if not self._accepts(key)}:
            raise ConfigError(_refusal(manifest["name"], refused, before, now))
        return Changes(list(differences), _is_longer(before, now), "plan.validation" in differences)

    def _accepts(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{each}.") for each in self.allowed)


def _refusal(run_name: str, refused: Mapping[str, str], before: RunFingerprint, now: RunFingerprint) -> str:
    lines = [f"  {key}: {text}" for key, text in refused.items()][:_MAX_SHOWN]
    if len(refused) > _MAX_SHOWN:
        lines.append(f"  and {len(refused) - _MAX_SHOWN} more")
    if any(".scheduler" in key for key in refused) and _is_longer(before, now):
        lines.append("The schedule was built from the old number of steps, so a longer run has another one.")
    if "data.train" in refused and now["data.train"].get("read") == "every epoch":
        lines.append(f"A lazy data set is known by its columns and leading rows. {SEED_IT}")
    names = sorted({key if key.startswith("plan.") else key.partition(".")[0] for key in refused})
    return (
        f"The run {run_name!r} was saved with other settings, and going on would change what it computes:\n"
        + "\n".join(lines)
        + f"\nUndo the change, choose another Run.name, or accept it with Run(allow_changes={names})."
    )


def resume_remedy(advice: str) -> str:
    """For an error that advises changing the plan: the sentence that says how a resume accepts that change."""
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


def _is_longer(before: RunFingerprint, now: RunFingerprint) -> bool:
    return any(before[key] != now[key] and _is_no_shorter(now[key], before[key]) for key in LIMITS)


def _is_no_shorter(limit: int | None, other: int | None) -> bool:
    return limit is None or (other is not None and limit >= other)


def _difference(key: str, before: RunFingerprint, now: RunFingerprint) -> str | None:
    if key not in before or key not in now:
        if key.startswith("plan."):  # It is a setting of another release, or validation that nothing reads.
            return None
        return f"is new: {_shown(now[key])}" if key in now else f"is gone: {_shown(before[key])}"
    old, new = before[key], now[key]
    if isinstance(old, dict) and isinstance(new, dict):
        changed = [k for k in without_notes(old) if old[k] != new.get(k, old[k])]
        parts = [f"{k} was {_shown(old[k])}, is now {_shown(new[k])}" for k in changed]
        more = [f"and {len(parts) - _MAX_SHOWN} more"] * (len(parts) > _MAX_SHOWN)
        return "; ".join(parts[:_MAX_SHOWN] + more)
    if old == new or (key in LIMITS and _is_no_shorter(new, old)):
        return None
    return f"was {_shown(old)}, is now {_shown(new)}"


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")
    return text if len(text) <= 100 else f"{text[:97]}..."
