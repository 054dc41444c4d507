"""A benchmark's figures, printed as Markdown and kept as JSON in build/benchmarks."""

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[1] / "build" / "benchmarks"


def spread(values: Iterable[float]) -> dict[str, float]:
    values = list(values)
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, float]:
    """Within each repeat, since the machine's speed differs between them."""
    return spread(above / below for above, below in zip(numerators, denominators, strict=True))


class Report:
    def __init__(self, name: str) -> None:
        self._file, self._tables = FOLDER / f"{name}.json", dict[str, Any]()

    def table(self, title: str, rows: Mapping[str, Mapping[str, Any]]) -> None:
        columns = list({column: None for row in rows.values() for column in row})
        print(f"\n| {' | '.join([title, *columns])} |\n{'|---' * (1 + len(columns))}|")
        for name, row in rows.items():
            print(f"| {' | '.join([name, *(_cell(row.get(column)) for column in columns)])} |", flush=True)
        self._tables[title] = rows
        FOLDER.mkdir(parents=True, exist_ok=True)
        self._file.write_text(json.dumps(self._tables, indent=1))


def _cell(value: Any) -> str:
    if isinstance(value, Mapping):
        dash = " to " if value["least"] < 0 else "-"
        return f"{_cell(value['median'])} ({_cell(value['least'])}{dash}{_cell(value['most'])})"
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
    return "" if value is None else str(value)
