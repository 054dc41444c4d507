"""Real worker processes over real gloo, started once for all tests, with no Ray around them.

The driver under test is the real one. `PoolCrew` carries its calls, and loses or adds workers on a script.
"""

import multiprocessing
from dataclasses import dataclass, fields, replace

import cloudpickle
import torch

import raytrainer as rt
from raytrainer._data.opening import LocalSite
from raytrainer._driver.snapshots import Seat
from raytrainer._driver.worker import Worker
from raytrainer._engine.backends import serve_store
from raytrainer._engine.device import Numerics
from raytrainer._engine.group import Rendezvous
from raytrainer._errors import PeerLostError, WorkersLostError
from raytrainer._job import Job

LOOPBACK = "127.0.0.1"


def _serve(pipe, address):
    torch.set_num_threads(1)
    worker = None
    while True:
        request = cloudpickle.loads(pipe.recv_bytes())
        if worker and isinstance(request, dict):
            worker.leave()
        try:
            if isinstance(request, dict):
                request.pop("numerics").adopt()
                worker, answer = Worker(device=torch.device("cpu"), address=address, **request), None
            else:
                with worker.blaming():
                    answer = request(worker)
        except (rt.Error, PeerLostError) as error:
            worker.leave()
            answer = error
        pipe.send_bytes(cloudpickle.dumps(answer))


class Pool:
    """The first three share memory. The fourth stands for another machine, so a group with it talks by gloo."""

    def __init__(self, size):
        context = multiprocessing.get_context("spawn")
        self.pipes, self._processes = [], []
        for number in range(size):
            address = LOOPBACK if number < 3 else "127.0.0.3"
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(theirs, address), daemon=True))
            self._processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()

    def ask(self, requests):
        """One request for each process number. Raises the first cause of any failure."""
        for number, request in requests.items():
            self.pipes[number].send_bytes(cloudpickle.dumps(request))
        answers = [cloudpickle.loads(self.pipes[number].recv_bytes()) for number in requests]
        errors = [answer for answer in answers if isinstance(answer, Exception)]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, PeerLostError))
        return answers

    def fitter(self, storage, monkeypatch):
        def fit(make_task, train, valid=None, *, callbacks=(), faults=(), **settings):
            def start(job, stack, session, make_crew):
                fit.crew = PoolCrew(self, session, make_task, faults)
                return fit.crew, *job._open_feeds(LocalSite(stack, session.plan), lambda: None)

            monkeypatch.setattr(Job, "_start_on_ray", start)
            return rt.fit(make_task, train, valid, callbacks=callbacks, **split_settings(storage, settings))

        fit.storage = storage
        return fit


def split_settings(storage, settings):
    """Sort flat keywords into a plan, a cluster and a run, over defaults that suit a small test."""
    left = {"batch_size": 12, "micro_batch_size": 3, "shuffle": False, "workers": 0, "device": "cpu"}
    left |= {"storage": storage, "track": False, "log_every": 1}
    left |= settings if "steps" in settings else {"epochs": 2, **settings}
    parts = {
        kind.__name__.lower(): kind(**{f.name: left.pop(f.name) for f in fields(kind) if f.name in left})
        for kind in (rt.Plan, rt.Cluster, rt.Run)
    }
    assert not left, f"unknown settings: {left}"
    return parts


@dataclass(frozen=True)
class Fault:
    call: int
    """It strikes at this call from the driver to the crew."""
    kind: str
    ranks: tuple[int, ...] = ()


class PoolCrew:
    device = "cpu"

    def __init__(self, pool, session, make_task, faults):
        workers = session.cluster.workers
        self.least, self.most = workers if isinstance(workers, tuple) else (workers, workers)
        self.calls = 0
        self._pool, self._faults = pool, list(faults)
        self._recipe = {
            "make_task": make_task,
            "plan": session.plan,
            "sharded": session.cluster.optimize == "sharded",
            "numerics": Numerics.current(),
        }
        self._ready, self._group, self._leaving = [], [], set()
        self._recruit(self.most)

    @property
    def seats(self):
        return [Seat(f"node {number // 2}", number in self._leaving) for number in self._group]

    def await_workers(self, count, idle):
        self._ready = [number for number in self._ready if number not in self._leaving]
        self._leaving = set()
        self._recruit(count)

    def form(self, total_steps, head):
        self._strike()
        self._group, self._store = list(self._ready), serve_store(LOOPBACK)
        places = [
            Rendezvous(LOOPBACK, self._store.port, 0, r, len(self._group)) for r in range(len(self._group))
        ]
        joins = [lambda worker, at=at: worker.join(at, total_steps, head) for at in places]
        return self._pool.ask(dict(zip(self._group, joins, strict=True)))[0]

    def wanted_change(self):
        if self._leaving:
            return "notice"
        return "growth" if len(self._ready) > len(self._group) else None

    def each(self, method, *args):
        self._strike()
        return self.inspect(lambda worker: method(worker, *args))

    def inspect(self, look):
        return self._pool.ask(dict.fromkeys(self._group, look))

    def train(self, span, on_pulse):
        """A step at a time, so that a fault can strike between any two."""
        left = span.most_steps
        while span.position < span.view.stop and left != 0:
            one = replace(span, most_steps=1)
            pulse = self.each(lambda worker, one=one: (worker.train(one), worker.pulse())[1])[0]
            span = replace(span, step=span.step + 1, position=span.position + pulse.reports[0].rows)
            left = left and left - 1
            if on_pulse(pulse):
                break

    def begin_save(self, folder):
        receipts = self.each(lambda worker: (worker.begin_save(folder), worker.receipt.result())[1])
        return lambda: (self._strike(), receipts)[1]

    def watch(self):
        pass

    def _recruit(self, count):
        free = [number for number in range(len(self._pool.pipes)) if number not in self._ready]
        new = free[: max(0, count - len(self._ready))]
        self._pool.ask(dict.fromkeys(new, self._recipe))
        self._ready += new

    def _strike(self):
        self.calls += 1
        for fault in [fault for fault in self._faults if fault.call == self.calls]:
            victims = {self._ready[rank % len(self._ready)] for rank in fault.ranks if self._ready}
            if fault.kind == "add":
                self._recruit(min(self.most, len(self._ready) + 1))
            elif fault.kind == "drain":
                self._leaving |= victims & set(self._group)
            else:
                self._ready = [number for number in self._ready if number not in victims]
                raise WorkersLostError("a worker died")
