"""The commands `raytrainer verify` and `raytrainer export`."""

import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from raytrainer._api.adapters import opened
from raytrainer._checkpoint.extract import as_safetensors
from raytrainer._checkpoint.format import MANIFEST
from raytrainer._cli.runs import StoredRun, find_run, megabytes, no_such_run, say
from raytrainer._core.errors import CheckpointError, ConfigError
from raytrainer._core.storage import Location
from raytrainer._tracking.console.progress_line import counted


def verify(target: str, storage: str | None) -> None:
    """Check every byte of a checkpoint, or of all the committed checkpoints of a run."""
    run = _as_run(target, storage)
    if run is None:
        _verify_one(target)
        return
    committed = [each for each in map(run.store.locate, run.store.names()) if (each / MANIFEST).exists()]
    failures, last = [], run.run_status.step if run.run_status and run.run_status.status == "finished" else 0
    if run.newest and run.newest.manifest["step"] < last:
        failures.append(
            f"The run finished at step {last:,}, and that checkpoint is gone. Restore it from a copy."
        )
    for folder in dict.fromkeys([*committed, run.chosen_checkpoint()]):
        try:
            _verify_one(folder)
        except CheckpointError as error:
            failures.append(str(error))
    if failures:
        raise CheckpointError("\n".join(failures))


def export(target: str, file: Path, *, storage: str | None, only: str | None, force: bool) -> None:
    if file.is_dir() or (file.exists() and not force):
        raise ConfigError(f"{file} exists. Name a new file, or replace a file with --force.")
    run = _as_run(target, storage)
    with opened(run.chosen_checkpoint() if run else target) as checkpoint:
        saved = checkpoint.state()
        keys = _keys_under(only, {str(key[-1]): key for key in saved.under("model")})
        weights = {
            name: tensor
            for name, key in keys.items()
            if (tensor := saved.dense(key)) and tensor.dtype != torch.complex128
        }
        _write_atomically(file, as_safetensors(saved, weights, {"format": "pt"}))
    say(
        f"Wrote {counted(len(weights), 'tensor')} of step {checkpoint.manifest['step']:,} to {file} "
        f"({megabytes(file.stat().st_size)})."
    )
    if others := [name for name in keys if name not in weights]:
        say(
            f"Left out {', '.join(others[:5])}, since safetensors holds only dense tensors. Load the file with "
            "strict=False, or export one model with --only.",
            "yellow",
        )


def _as_run(target: str, storage: str | None) -> StoredRun | None:
    if target.startswith("runs:/"):
        return None
    run = find_run(target, storage)
    if run is None and not Location.parse(target).exists():
        raise no_such_run(target, storage)
    return run


def _verify_one(target: str | Location) -> None:
    with opened(target) as checkpoint:
        size = checkpoint.verify()
    say(f"{target} is whole: step {checkpoint.manifest['step']:,}, {megabytes(size)}.")


def _keys_under(only: str | None, keys: dict[str, Any]) -> dict[str, Any]:
    prefix = f"{only}." if only else ""
    chosen = {name.removeprefix(prefix): key for name, key in keys.items() if name.startswith(prefix)}
    if only and not chosen:
        models = sorted({name.partition(".")[0] for name in keys if "." in name})
        raise ConfigError(f"The checkpoint has no weights under {only!r}. Its models are {models}.")
    return chosen


def _write_atomically(file: Path, pieces: Iterable[memoryview]) -> None:
    """Write through a temporary file, so that a failure leaves any old file as it was."""
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                stream.writelines(pieces)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(
            f"Can't write {file}: {error.strerror}. Name a place with room that you may write to."
        ) from None
