"""Draws the last run of throughput.py as build/benchmarks/throughput.svg."""

import json
from collections import defaultdict

import matplotlib
from matplotlib.figure import Figure
from report import FOLDER

RATIO = "Sharded's speed over it"
OURS, THEIRS = "#1f6feb", "#9aa4b0"


def main() -> None:
    file = FOLDER / "throughput.json"
    tables = json.loads(file.read_text()) if file.exists() else {}
    works = defaultdict[str, dict[str, float]](dict)
    for title, rows in tables.items():
        for name, row in rows.items():
            if RATIO in row:
                works[title.partition(",")[0]][name] = 1 / row[RATIO]["median"] if row[RATIO] else 1
    if not works:
        raise SystemExit(f"{file} has no speeds to draw. Run `make bench-throughput` first.")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, (work, speeds) in zip(
        figure.subplots(1, len(works), squeeze=False)[0], works.items(), strict=True
    ):
        names = sorted(speeds, key=speeds.__getitem__)
        colors = [OURS if name.startswith("raytrainer") else THEIRS for name in names]
        axes.bar_label(
            axes.barh(names, [speeds[name] for name in names], color=colors), fmt="%.2f", padding=3
        )
        axes.set_title(f"{work}: relative speed", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    figure.savefig(FOLDER / "throughput.svg", metadata={"Date": None, "Creator": None})
    print(f"Drew {FOLDER / 'throughput.svg'}")


if __name__ == "__main__":
    main()
