"""The simulated GPU's state, and the stand-ins for `torch.cuda`, `torch.accelerator` and streams."""

import os
import threading
import time
import weakref
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

TYPE = "sim"
ASSERT = 710, "device-side assert triggered"
ECC = 214, "uncorrectable ECC error encountered"


class RuleError(AssertionError):
    """On a real GPU this would hang, or give a wrong result in silence."""


class Gpu:
    def __init__(self):
        self.generator = torch.Generator()
        self.total_memory = 80 << 30
        """What it reports. No allocation is checked against it."""
        self.error = None
        """Makes the exception that every call raises from now on."""
        self.queue = deque()
        """The events of collectives that later kernels must wait for."""
        self.in_use = {}
        """For each collective that nobody has waited for: the addresses that it reads, and those that it writes."""
        self.host_waits = self.bytes_to_host = self.largest_tensor = self.caches_emptied = 0
        self.downloads_under_way = 0
        """Copies into pinned memory since the host last synchronized a stream."""
        self.seconds_ahead = 0.0
        """A test adds to it for kernels that take time on the GPU and none on the host."""
        self.before_kernel = lambda args: None

    def fail(self, code, text):
        def make_error():
            error = torch.AcceleratorError(f"CUDA error: {text}")
            error.error_code = code
            return error

        self.error = make_error

    def check(self):
        if self.error:
            raise self.error()

    def drain(self):
        """Kernels run at once here, so the host waits where a real GPU's stream would."""
        for event in self.queue.copy():
            event.wait()
        while self.queue and self.queue[0].is_set():
            self.queue.popleft()
        self.check()


gpu = Gpu()


class Stream:
    _current = threading.local()

    def __init__(self, device=None):
        self.uploads = []
        """Memory that was filled on this stream since its last event."""

    @classmethod
    def current(cls, device=None):
        return getattr(cls._current, "stream", DEFAULT_STREAM)

    def __enter__(self):
        self._current.outer, self._current.stream = self.current(), self

    def __exit__(self, *_):
        self._current.stream = self._current.outer

    def record_event(self):
        event, self.uploads = SimpleNamespace(uploads=self.uploads, query=self.query), []
        return event

    def wait_event(self, event):
        while event.uploads:
            event.uploads.pop().uploading = False

    def wait_stream(self, stream):
        gpu.check()

    def query(self):
        gpu.check()
        return all(event.is_set() for event in gpu.queue.copy())

    def synchronize(self):
        gpu.drain()
        gpu.downloads_under_way = 0


DEFAULT_STREAM = Stream()


class Event:
    def __init__(self, device=None, *, enable_timing=False):
        self._is_timed, self._time = enable_timing, None

    def record(self, stream=None):
        gpu.drain()  # like a kernel, it comes after the collectives that its stream waits for
        self._time = time.perf_counter() + gpu.seconds_ahead

    def query(self):
        gpu.check()
        return True

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed):
            raise RuntimeError("Both events must be created with argument 'enable_timing=True'.")
        return 1000 * (end._time - self._time)


def record_stream(tensor, stream=None):
    """torch records an event when it frees such memory, and aborts the process if that fails."""
    weakref.finalize(tensor.untyped_storage(), lambda: gpu.error and os.abort()).atexit = False


def _properties(device):
    """Each process has a GPU of its own, unless it was given one as Ray does it."""
    return SimpleNamespace(
        uuid=os.environ.get("CUDA_VISIBLE_DEVICES") or os.getpid(), total_memory=gpu.total_memory
    )


def _empty_cache():
    gpu.drain()
    gpu.caches_emptied += 1


def _empty_like(tensor, *, pin_memory=False, plain=torch.empty_like, **options):
    made = plain(tensor, **options)
    if pin_memory:
        made.untyped_storage().pinned = True
    return made


def install():
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: gpu.check() or 0,
        get_device_properties=_properties,
        get_per_process_memory_fraction=lambda device: 1.0,
        get_device_name=lambda device: "a simulated GPU",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=gpu.generator.manual_seed,
        manual_seed_all=gpu.generator.manual_seed,
        get_rng_state=lambda device=None: gpu.generator.get_state(),
        set_rng_state=lambda state, device=None: gpu.generator.set_state(state),
    )
    _setup_privateuseone_for_python_backend(TYPE, module)
    # A back end that is written in Python has no streams, allocator or pinned memory of its own.
    torch.Stream, torch.Event, torch.empty_like = Stream, Event, _empty_like
    torch.Tensor.record_stream = record_stream
    vars(torch.accelerator).update(
        current_stream=Stream.current,
        synchronize=lambda device=None: gpu.drain(),
        empty_cache=_empty_cache,
        max_memory_allocated=lambda device=None: gpu.largest_tensor,
        device_index=nullcontext,
    )
