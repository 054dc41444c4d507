"""Processes that each run a `Worker`, as Ray's actors do. One that dies is replaced at once."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait
from types import SimpleNamespace

import cloudpickle
import torch

import raytrainer as rt
from raytrainer._core.device import choose_device, is_gpu
from raytrainer._core.errors import DeviceLostError, PeerLostError, WorkersLostError
from raytrainer._core.pickling import pickle_modules_by_name
from raytrainer._worker.worker import Worker

LOOPBACK = "127.0.0.1"


def _forking_context():
    """Its processes start with the slow imports done."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import could start CUDA, which no fork survives
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "support.tasks", "torch._dynamo", "torchmetrics", "pytest"])
    return context


def die(_=None):
    os.kill(os.getpid(), signal.SIGKILL)


class ProcessesLostError(WorkersLostError):
    def __init__(self, cause, numbers):
        super().__init__(cause)
        self.numbers = set(numbers)


class WorkerProcesses:
    """The first three share memory. The fourth stands for another machine, so a group with it talks by gloo.

    Each new process first calls `set_up` with its number.
    """

    def __init__(self, size, set_up=lambda number: None):
        pickle_modules_by_name()
        self.size, self._set_up = size, cloudpickle.dumps(set_up)
        self.exit_codes = []
        """Of the processes that were lost during a request."""
        self.seconds_to_come_free = None
        """From the last failure until every survivor had answered."""
        self._processes = [self._start(number) for number in range(size)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._processes:
            _end(each.process)

    def replace(self, number):
        _end(self._processes[number].process)
        self._processes[number] = self._start(number)

    def ask(self, requests, generation=-1):
        """One request for each process number: a worker's arguments, or a function to call with that worker.

        On a failure all others are told to leave the group of that generation. Raises its first cause.
        """
        for number, request in requests.items():
            self._processes[number].requests.send_bytes(cloudpickle.dumps(request))
        awaited, answers, failed_at = {self._processes[n].requests: n for n in requests}, {}, None
        try:
            while awaited:
                for pipe in wait(list(awaited)):
                    answer = answers[awaited.pop(pipe)] = _receive(pipe)
                    if isinstance(answer, Exception) and failed_at is None:
                        failed_at = time.monotonic()
                        self._tell_to_leave(awaited.values(), generation)
        finally:
            for number in awaited.values():  # a test has timed out, and the next must not get its answers
                self.replace(number)
        if failed_at is not None:
            self.seconds_to_come_free = time.monotonic() - failed_at
            raise self._first_cause(answers)
        return [answers[number] for number in requests]

    def _first_cause(self, answers):
        lost = {
            n: each for n, each in answers.items() if isinstance(each, WorkersLostError | DeviceLostError)
        }
        for number in lost:
            self.exit_codes.append(_end(self._processes[number].process))
            self.replace(number)
        errors = [
            each for n, each in sorted(answers.items()) if isinstance(each, Exception) and n not in lost
        ]
        errors += [ProcessesLostError(str(error), lost) for error in lost.values()]
        return min(errors, key=lambda error: isinstance(error, PeerLostError))

    def _tell_to_leave(self, numbers, generation):
        for control in [self._processes[number].control for number in numbers]:
            with suppress(EOFError, OSError):
                control.send(generation)
                control.recv()  # or it might leave the next group instead

    def _start(self, number):
        context = _forking_context()
        (requests, their_requests), (control, their_control) = context.Pipe(), context.Pipe()
        arguments = their_requests, their_control, number, self._set_up
        (process := context.Process(target=_serve, args=arguments, daemon=True)).start()
        return SimpleNamespace(process=process, requests=requests, control=control)


def _end(process):
    process.kill()
    process.join()
    return process.exitcode


def _receive(pipe):
    try:
        return cloudpickle.loads(pipe.recv_bytes())
    except (EOFError, OSError):
        return WorkersLostError("a worker died")


def _await_the_abort(device):
    """A worker has come free only once its GPU has."""
    if is_gpu(device):
        with suppress(Exception):  # the GPU has failed, which the reply already says
            torch.accelerator.synchronize(device)


def _serve(requests, control, number, set_up):
    def obey():
        with suppress(EOFError):
            while True:
                generation = control.recv()
                control.send(worker.leave(generation))

    address = LOOPBACK if number < 3 else "127.0.0.3"
    worker = Worker(None, None, torch.device("cpu"))
    threading.Thread(target=obey, daemon=True).start()
    torch.set_num_threads(1)
    cloudpickle.loads(set_up)(number)
    while True:
        request = cloudpickle.loads(requests.recv_bytes())
        try:
            if isinstance(request, dict):
                worker.leave()
                request.pop("numerics").adopt()
                worker, answer = (
                    Worker(device=choose_device(request.pop("device")), address=address, **request),
                    None,
                )
            else:
                with worker.as_task_error():
                    answer = request(worker)
            reply = cloudpickle.dumps(answer)
        except (rt.Error, PeerLostError) as error:
            worker.leave()
            _await_the_abort(worker._device)
            reply = cloudpickle.dumps(error)
        requests.send_bytes(reply)
