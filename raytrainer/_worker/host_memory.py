"""The limits that its machine, its cgroups and its resource limits set on this process's memory."""

import math
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Ray starts to kill workers when 95% is in use.
_RESERVED_SHARE = 0.1
_CGROUP_V2_FILES = ("memory.max", "memory.current", "")
_CGROUP_V1_FILES = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
# Each has the line of /proc/self/status that says how much of it is in use.
_PROCESS_LIMITS = {"RLIMIT_DATA": "VmData", "RLIMIT_AS": "VmSize"}


class Capacity(NamedTuple):
    kind: str
    key: str | None
    """The same for the processes of a machine that share this memory. None if it is one process's alone."""
    size: int


def capacities(root: Path = Path("/")) -> list[Capacity]:
    """The most that could ever be held under each limit, with swap."""
    found, swap = [Capacity(name, None, limit) for name, limit in _process_limits()], 0
    with suppress(OSError, KeyError):
        kib = _read_table(root / "proc/meminfo")
        swap = 1024 * kib.get("SwapTotal:", 0)
        found.append(Capacity("node", "node", 1024 * kib["MemTotal:"] + swap))
    for folder, (limit_file, *_) in _cgroups(root):
        with suppress(OSError, ValueError):
            size = int((folder / limit_file).read_text()) + _cgroup_swap(folder, swap)
            # Each container sees its own cgroup at the same path, so the inode tells them apart.
            found.append(Capacity("cgroup", f"cgroup {folder.stat().st_ino}", size))
    return found


def spare_bytes_of_process() -> float:
    """The bytes that are free under this process's own resource limits."""
    spare = math.inf
    for name, limit in _process_limits():
        with suppress(OSError):
            used = re.search(rf"{_PROCESS_LIMITS[name]}:\s*(\d+)", Path("/proc/self/status").read_text())
            spare = min(spare, limit - 1024 * int(used[1] if used else 0))
    return spare


def spare_bytes(root: Path = Path("/")) -> float:
    """The bytes that are free under the tightest shared limit, less a reserve. Only Linux reports limits."""
    limits = [*_machine_limit(root), *_cgroup_limits(root)]
    return min((free - _RESERVED_SHARE * total for total, free in limits), default=math.inf)


def _machine_limit(root: Path) -> Iterator[tuple[int, int]]:
    with suppress(OSError, KeyError):
        kib = _read_table(root / "proc/meminfo")
        yield 1024 * kib["MemTotal:"], 1024 * kib["MemAvailable:"]


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield the total and the free bytes of each cgroup that has a limit."""
    for folder, (limit_file, usage_file, prefix) in _cgroups(root):
        with suppress(OSError, KeyError, ValueError):  # A cgroup without a limit says "max".
            limit, usage = (int((folder / file).read_text()) for file in (limit_file, usage_file))
            stats = _read_table(folder / "memory.stat")
            page_cache = stats[f"{prefix}inactive_file"] + stats[f"{prefix}active_file"]
            yield limit, limit - usage + page_cache


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """Yield the folder of this process's cgroup and of each one above it, with the names of their files."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in ("", "memory"):
                own, files = Path(path.lstrip("/")), _CGROUP_V1_FILES if controller else _CGROUP_V2_FILES
                yield from (
                    (root / "sys/fs/cgroup" / controller / each, files) for each in [own, *own.parents]
                )


def _cgroup_swap(folder: Path, on_machine: int) -> int:
    with suppress(OSError, ValueError):
        return min(on_machine, int((folder / "memory.swap.max").read_text()))
    return on_machine


def _process_limits() -> Iterator[tuple[str, int]]:
    for name in _PROCESS_LIMITS if sys.platform == "linux" else ():  # macOS doesn't enforce them.
        if (limit := resource.getrlimit(getattr(resource, name))[0]) != resource.RLIM_INFINITY:
            yield name, limit


def _read_table(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
