"""A pytest plugin that adds every log and every process's stacks to the report of a test that times out.

It covers pytest-timeout's limit, `wait_until` and a `Child`'s `process.wait`. The report is taken at the
timeout itself, since the test's cleanup then kills the processes.
"""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.processes import Child, is_running, program, timeout_listeners

_LOG_LINES, _COMMAND_CHARACTERS = 200, 200
_DUMP_SECONDS, _DUMP_ATTEMPTS = 10, 3
_reports = []


def pytest_configure(config):
    timeout_listeners.append(_take_report)
    config.add_cleanup(lambda: timeout_listeners.remove(_take_report))


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_timeout_set_timer():
    before = signal.getsignal(signal.SIGALRM)
    result = yield
    if (fail := signal.getsignal(signal.SIGALRM)) is not before:  # its thread method sets no handler

        def report_and_fail(number, frame):
            __tracebackhide__ = True
            _take_report()
            fail(number, frame)

        signal.signal(signal.SIGALRM, report_and_fail)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    while _reports:
        report.sections.append(("Logs and stacks at the timeout", _reports.pop(0)))
    return report


def _take_report():
    logs = [_describe_log(file) for child in Child.live for file in child.logs]
    _reports.append("\n".join([*logs, *map(_describe_process, _processes())]))


def _describe_log(file):
    try:
        lines = file.read_text(errors="replace").splitlines()
    except OSError as error:
        lines = [str(error)]
    cut = f", the last {_LOG_LINES} of {len(lines)} lines" if len(lines) > _LOG_LINES else ""
    return "\n".join([f"=== Log {file}{cut}", *lines[-_LOG_LINES:], ""])


def _processes():
    """This process and its descendants. Those whose parent has died are found by their session."""
    roots, sessions = [psutil.Process()], {child.process.pid for child in Child.live}
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(process.pid) in sessions:
                roots.append(process)
    found = {}
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            found |= {process.pid: process for process in [root, *root.children(recursive=True)]}
    return [found[pid] for pid in sorted(found) if is_running(found[pid])]


def _describe_process(process):
    try:
        command = " ".join(" ".join(process.cmdline()).split())[:_COMMAND_CHARACTERS]
        title = f"=== Process {process.pid}, {process.status()}: {command}"
        is_python = "python" in Path(process.exe()).name.lower()  # Ray's workers change their command
    except psutil.Error as error:
        return f"=== Process {process.pid}: {error}\n"
    return f"{title}\n{_stacks(process.pid) if is_python else ''}"


def _stacks(pid):
    """py-spy reads the process's memory without pausing it, so a frozen one can't hold the report up."""
    command = [program("py-spy"), "dump", "--nonblocking", f"--pid={pid}"]
    for _ in range(_DUMP_ATTEMPTS):  # a busy process can change a stack while it is being read
        try:
            dump = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_DUMP_SECONDS, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"No stacks: {error}\n"
        if dump.returncode == 0:
            return dump.stdout.partition("\n\n")[2]  # its heading repeats the command
    return f"No stacks: {dump.stdout}{dump.stderr}"
