"""Draws the last run of throughput.py as build/benchmarks/throughput.svg."""

import json

import matplotlib
from matplotlib.figure import Figure
from report import FOLDER

OURS, THEIRS = "#1f6feb", "#9aa4b0"


def main() -> None:
    tables = json.loads((FOLDER / "throughput.json").read_text())
    works = {work: rows for work, rows in tables.items() if "DDP, tuned" in rows}
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, (work, rows) in zip(
        figure.subplots(1, len(works), squeeze=False)[0], works.items(), strict=True
    ):
        times = {name: row["ms a step"]["median"] for name, row in rows.items()}
        names = sorted(times, key=times.__getitem__, reverse=True)
        colors = [OURS if name.startswith("raytrainer") else THEIRS for name in names]
        axes.bar_label(axes.barh(names, [times[name] for name in names], color=colors), fmt="%.0f", padding=3)
        axes.set_title(f"{work}: median ms a step", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    figure.savefig(FOLDER / "throughput.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
