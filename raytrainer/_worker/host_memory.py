"""How much more memory this process may use before its machine or its cgroup runs out."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Ray starts to kill workers when 95% is in use.
_RESERVED_SHARE = 0.1
_CGROUP_V2_FILES = ("memory.max", "memory.current", "")
_CGROUP_V1_FILES = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def spare_bytes(root: Path = Path("/")) -> float:
    """The bytes that are free under the tightest limit, less a reserve. Only Linux reports limits."""
    limits = [*_machine_limit(root), *_cgroup_limits(root)]
    return min((free - _RESERVED_SHARE * total for total, free in limits), default=math.inf)


def _machine_limit(root: Path) -> Iterator[tuple[int, int]]:
    with suppress(OSError, KeyError):
        kib = _read_table(root / "proc/meminfo")
        yield 1024 * kib["MemTotal:"], 1024 * kib["MemAvailable:"]


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield the total and the free bytes of this process's cgroup, and of each one above it."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller not in ("", "memory"):
                continue
            limit_file, usage_file, prefix = _CGROUP_V1_FILES if controller else _CGROUP_V2_FILES
            own = Path(path.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controller / each for each in [own, *own.parents]):
                with suppress(OSError, KeyError, ValueError):  # A cgroup without a limit says "max".
                    limit, usage = (int((folder / file).read_text()) for file in (limit_file, usage_file))
                    stats = _read_table(folder / "memory.stat")
                    page_cache = stats[f"{prefix}inactive_file"] + stats[f"{prefix}active_file"]
                    yield limit, limit - usage + page_cache


def _read_table(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
