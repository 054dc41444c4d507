"""Starts contenders as real jobs, reads their steps, and lets several take turns on the machine.

All but one are frozen, with their drivers and their Ray. So each pays for its own background work, and a slow
minute of the machine falls on all alike.
"""

import json
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from contenders import workload

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.processes import Child, wait_until

Contender = dict[str, Any]
"""A script in contenders/, and its options."""

_DEBIANS_FASHION = Path("/usr/share/datasets/fashion-mnist")
FASHION = _DEBIANS_FASHION if _DEBIANS_FASHION.is_dir() else Path("~/.raytrainer/data/fashion-mnist")
"""Where Fashion-MNIST is, or is downloaded to."""

_WARM_UP_TURNS = 2
# One turn's speed varies by over 10%, and on the transformer the contenders are closer than that.
_TURNS_PER_REPEAT = defaultdict(lambda: 2, {"3M transformer": 10, "6M decoder": 3, "3M convnet": 3})


class Line(NamedTuple):
    time: float
    pid: int
    step: int
    loss: float
    began: float
    """When the step began. Only raytrainer notes it."""


class Job(Child):
    """All times are read from the lines that its workers write, one for each finished step."""

    def __init__(
        self, scratch: Path, work: str, script: str, file: Path | None = None, env: Any = None, **options: Any
    ) -> None:
        if file is None and not (file := scratch / f"{workload.WORKS[work].data.__name__}.parquet").exists():
            workload.write_rows(file, *workload.WORKS[work].data())
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        (self.folder / "steps").touch()
        self._lines, self._read_bytes, self.launched = list[Line](), 0, time.time()
        self.edges = [self.launched]
        """The moments at which it woke and was frozen, in turn."""
        self.loopback_bytes = 0
        """What crossed the loopback interface during its turns."""
        options |= {"work": work, "file": str(file), "folder": str(self.folder)}
        script_file = Path(__file__).parent / "contenders" / f"{script}.py"
        super().__init__(
            [sys.executable, script_file, json.dumps(options)],
            self.folder / "log",
            env=os.environ | (env or {}),
        )

    def lines(self, since: float = 0) -> list[Line]:
        assert self.process.poll() in (None, 0), self.output
        with (self.folder / "steps").open("rb") as log:
            log.seek(self._read_bytes)
            whole = [line for line in log if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, whole))
        self._lines += [
            Line(float(t), int(p), int(s), *map(float, rest)) for t, p, s, *rest in map(bytes.split, whole)
        ]
        return [line for line in self._lines if line.time > since]

    def await_step(self, step: int, every: float = 0.5) -> None:
        wait_until(
            lambda: any(line.step >= step for line in self.lines()[-1:]), f"step {step}", 600, every=every
        )

    def freeze(self) -> None:
        self.send_all(signal.SIGSTOP)
        self.edges.append(time.time())

    def take_turn(self, seconds: float) -> None:
        before = _loopback_bytes()
        self.send_all(signal.SIGCONT)
        self.edges.append(time.time())
        time.sleep(seconds)
        self.freeze()
        self.loopback_bytes += _loopback_bytes() - before

    def awake_at(self, moments: Any) -> np.ndarray:
        """For each moment, the seconds that it had been awake since its launch."""
        spans = np.diff(self.edges)
        spans[1::2] = 0
        return np.interp(moments, self.edges, [0, *np.cumsum(spans)])

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def loss_over(self, steps: Collection[int]) -> float:
        return statistics.fmean(line.loss for line in self.lines() if line.step in steps)


def _loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


@contextmanager
def scratch_folder(tracked: bool = True) -> Iterator[Path]:
    """With an MLflow database, as on a machine that has run anything before."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that no frozen job is left behind
    with tempfile.TemporaryDirectory() as folder:
        if tracked:
            from raytrainer._tracking.mlflow.destination import import_mlflow

            import_mlflow().MlflowClient(f"sqlite:///{folder}/mlflow.db")
        yield Path(folder)


class Timing(NamedTuple):
    milliseconds: list[float]
    """A step's mean time in each repeat."""
    loss: float
    """Over the same 20 early steps, while it still falls steeply."""
    driver_load: float
    """The share of a core that the job's first process used."""
    driver_bytes: int
    last_step: int
    loopback_bytes: float
    """In a step, over all of the job's processes."""


def take_turns(
    scratch: Path, contenders: Mapping[str, Contender], repeats: int, turn_seconds: float = 2.0
) -> dict[str, Timing]:
    turns = max(_TURNS_PER_REPEAT[contender["work"]] for contender in contenders.values())
    with ExitStack() as stack:
        jobs = {}
        for name, contender in contenders.items():
            options = dict(contender)
            head_start = options.pop("head_start", 10)
            jobs[name] = stack.enter_context(Job(scratch, **options))
            jobs[name].await_step(head_start)
            jobs[name].freeze()
        marks, used, sent = defaultdict[str, list[float]](list), {}, {}
        for count in [_WARM_UP_TURNS] + [turns] * repeats:
            for _ in range(count):
                for job in jobs.values():
                    job.take_turn(turn_seconds)
            for name, job in jobs.items():
                marks[name].append(job.edges[-1])
                used.setdefault(name, job.cpu_seconds())
                sent.setdefault(name, job.loopback_bytes)
        common = set.intersection(*({line.step for line in job.lines()} for job in jobs.values()))
        timings = {}
        for name, job in jobs.items():
            times, awake = _step_times(job, marks[name]), np.diff(job.awake_at(marks[name]))
            timings[name] = Timing(
                times,
                job.loss_over(sorted(common)[:50][-20:]),
                (job.cpu_seconds() - used[name]) / awake.sum(),
                job.process.memory_info().rss,
                job.lines()[-1].step,
                (job.loopback_bytes - sent[name]) / (1000 * awake / times).sum(),
            )
        return timings


def _step_times(job: Job, marks: list[float]) -> list[float]:
    """Between the marks. A pause counts wherever it falls, and a job is as quick as its slowest worker."""
    rates, lines = [], job.lines()
    for pid in {line.pid for line in lines}:
        times, steps = np.transpose([(line.time, line.step) for line in lines if line.pid == pid])
        edges = job.awake_at(np.minimum(marks, times[-1]))
        rates.append(np.diff(np.interp(edges, job.awake_at(times), steps)) / np.diff(edges))
    return (1000 / np.min(rates, axis=0)).tolist()


def peak_mib(pid: int) -> float:
    return _memory_mib(pid)["VmHWM"]


def unshared_mib(pid: int) -> float:
    memory = _memory_mib(pid)
    return memory["VmRSS"] - memory["RssShmem"]


def _memory_mib(pid: int) -> dict[str, float]:
    fields = re.findall(r"(\w+):\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return {name: int(kib) / 1024 for name, kib in fields}


def check_same_loss(losses: Mapping[str, float], tolerance: float) -> None:
    if max(losses.values()) > (1 + tolerance) * min(losses.values()):
        raise SystemExit(f"The losses differ by over {tolerance:.1%}, so not all did the same work: {losses}")
