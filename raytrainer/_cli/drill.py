"""The command `raytrainer drill`: runs a job with and without injected faults, and compares the weights."""

import json
import logging
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import xxhash

from raytrainer._api.adapters import as_cluster
from raytrainer._api.job import Job
from raytrainer._checkpoint.store import RunStore
from raytrainer._core import codec
from raytrainer._core.errors import ConfigError
from raytrainer._core.result import Recovery, Result
from raytrainer._core.settings import Cluster, Plan, Run
from raytrainer._driver.reporter import Reporter
from raytrainer._driver.resume_source import open_checkpoint
from raytrainer._ray import runtime
from raytrainer._ray.launcher import MakeWorkerGroup
from raytrainer._ray.workers.fault_injection import Fault, FaultyWorkerGroup, schedule
from raytrainer._tracking.console.progress_line import counted

_HANG_TIMEOUT = 5.0
_say = partial(print, flush=True)


def drill(job_file: Path, flags: Sequence[str], *, faults: int, seed: int) -> NoReturn:
    """Run the file as a script, up to its first call of `fit`, and drill that call."""
    if not job_file.is_file():
        raise ConfigError(
            f"There is no job file at {job_file}. Name the Python file that calls raytrainer.fit."
        )
    if faults < 1:
        raise ConfigError(f"--faults is {faults}. It must be 1 or more.")

    def fit(
        make_task: Callable[[], Any],
        train: Any,
        valid: Any = None,
        *,
        plan: Plan,
        cluster: Cluster = Cluster(),
        run: Run = Run(),
        callbacks: Any = (),
    ) -> NoReturn:
        plan = replace(plan, bitwise=True, micro_batch_size=plan.micro_batch_size or plan.batch_size)
        run = replace(run, name=None, profile=False, log_model=False)
        same = _compare(
            Job(make_task, train, valid, plan, _elastic(as_cluster(cluster)), run, callbacks), faults, seed
        )
        sys.exit(0 if same else 1)  # The rest of the script would mistake the drill's model for a real one.

    logging.getLogger("raytrainer").setLevel(logging.ERROR)  # Warnings about injected faults are only noise.
    vars(sys.modules["raytrainer"])["fit"] = fit
    sys.argv = [str(job_file), *flags]
    sys.path.insert(0, os.path.dirname(os.path.abspath(job_file)))
    runpy.run_path(str(job_file), run_name="__main__")
    raise ConfigError(f"{job_file} ended without calling raytrainer.fit, so there was nothing to drill.")


def _elastic(cluster: Cluster) -> Cluster:
    """Return the cluster to drill on. It allows at least two workers, unless there is only one accelerator."""
    asked = cluster.workers[1] if isinstance(cluster.workers, tuple) else cluster.workers or 1
    accelerators = (
        0 if cluster.device == "cpu" else torch.cuda.device_count() + torch.backends.mps.is_available()
    )
    return replace(
        cluster,
        workers=(1, max(asked, 1 if accelerators == 1 else 2)),
        device=cluster.device.partition(":")[0],
        hang_timeout=min(cluster.hang_timeout, _HANG_TIMEOUT),
        max_restarts=sys.maxsize,
    )


def _compare(job: Job, faults: int, seed: int) -> bool:
    fresh_callbacks = codec.dumps(job.callbacks.state(), "callbacks")
    with runtime.connected(job.cluster):
        baseline, expected = _run(job, [], None)
        _say(f"Calm run: {counted(baseline.steps, 'step')}, weights {_checksum(expected)}")
        job.callbacks.load(codec.loads(fresh_callbacks))
        printer = _FaultPrinter()
        worker_group = partial(
            FaultyWorkerGroup, faults=schedule(faults, baseline.steps, seed), on_fault=printer.injected
        )
        faulty, found = _run(job, [printer], worker_group)
    lost = sum(recovery.seconds_lost for recovery in faulty.recoveries)
    _say(
        f"With {counted(printer.faults, 'fault')}: {counted(faulty.steps, 'step')}, {lost:.1f} s lost, "
        f"weights {_checksum(found)}"
    )
    if not printer.faults:
        raise ConfigError("The run was too short for any fault to strike. Give it more steps.")
    if different := [name for name in expected | found if expected.get(name) != found.get(name)]:
        _say(
            f"The weights DIFFER, in {len(different)} of {len(expected)} tensors, such as {different[0]}. Look for "
            "state outside parameters, buffers and get_extra_state, or randomness that no seed reaches."
        )
    else:
        _say("The weights are the same, bit for bit.")
    return not different


def _run(
    job: Job, reporters: Sequence[Reporter], make_worker_group: MakeWorkerGroup | None
) -> tuple[Result, dict[str, str]]:
    """Run the job, delete what it stored, and return its result with a checksum of each weight."""
    folder = job.folder()
    try:
        result = job.execute(store := RunStore(folder), reporters, make_worker_group)
        saved = open_checkpoint(store.locate(store.names()[0])).state()
        values = ((key[-1], saved.fetch([(key, None)])[key, None]) for key in saved.under("model"))
        return result, {str(name): xxhash.xxh3_64_hexdigest(codec.dumps(value, "")) for name, value in values}
    finally:
        folder.remove()


def _checksum(weights: dict[str, str]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(weights, sort_keys=True).encode())


class _FaultPrinter(Reporter):
    """Prints one line for each regrouping, with the faults that caused it."""

    def __init__(self) -> None:
        self.faults = 0
        self._pending: list[str] = []

    def injected(self, fault: Fault, rank: int) -> None:
        self.faults += 1
        self._pending.append(f"{fault.kind} rank {rank}")

    def regrouped(self, recoveries: tuple[Recovery, ...]) -> None:
        last = recoveries[-1]
        what, self._pending = ", ".join(self._pending) or "add a worker", []
        _say(
            f"  step {last.step + last.steps_replayed:>5}  {what:<14} {last.workers_before} -> {last.workers_after} "
            f"workers  {last.steps_replayed:>3} replayed  {last.seconds_lost:4.1f} s lost"
        )
