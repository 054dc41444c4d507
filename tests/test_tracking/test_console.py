"""The console's output, and the flags and exit statuses of `launch`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import raytrainer as rt
from raytrainer._tracking.console import progress_line
from raytrainer._tracking.console import reporter as console
from support.plain import curve
from support.tasks import Mlp, Noisy, table

PROGRESS = r"epoch 1/2  step \d/10  loss \d\.\d{4}  [\d,]+ rows/s  2 workers  \d+s left"


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(console, "_PLAIN_LINE_SECONDS", 0)
    monkeypatch.setattr(console, "_REDRAW_SECONDS", 0)
    monkeypatch.setattr(progress_line, "_SAMPLE_SECONDS", 0)


def test_without_a_terminal_progress_comes_in_plain_lines(fit, capsys, eager):
    fit(Mlp, table(), workers=2, name="[bold]run[red]")
    output = capsys.readouterr().out
    assert re.search(f"^{PROGRESS}$", output, re.MULTILINE)
    assert "Run [bold]run[red]\n" in output
    assert not re.search(r"[\x1b\r]", output)


def test_on_a_terminal_progress_is_one_live_line_and_the_cursor_comes_back(fit, capsys, eager, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    fit(Mlp, table(), table(3), workers=2)
    output = capsys.readouterr().out
    assert re.search(f"━.*{PROGRESS}", output)
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")


def test_the_closing_table_gives_each_metrics_best_and_last_value_with_its_epoch(fit, capsys):
    result = fit(Noisy, table(), table(30, seed=1), epochs=6)
    rows = {cells[0]: cells[1:] for line in capsys.readouterr().out.splitlines() if (cells := line.split())}
    for key, pick in {"valid/loss": min, "valid/accuracy": max, "train/accuracy": max}.items():
        values = curve(result, key)
        assert rows[key] == [
            f"{pick(values):.4f}",
            str(values.index(pick(values)) + 1),
            f"{values[-1]:.4f}",
            "6",
        ]


def test_the_profile_times_each_layer_both_ways_and_changes_no_result(fit, capsys):
    result = fit(Noisy, table(120), profile=True)
    cells = re.search(r"net\.4 \(Linear\) +([\d.]+) +([\d.]+)", output := capsys.readouterr().out)
    assert min(map(float, cells.groups())) > 0
    assert json.loads(Path(re.search("Chrome trace: (.*)", output)[1]).read_text())["traceEvents"]
    assert curve(result, "train/loss") == curve(fit(Noisy, table(120)), "train/loss")
    assert {"perf/rows_per_second", "perf/backward_ms", "perf/peak_memory_mb"} <= result.metrics.keys()


def launched(monkeypatch, *flags):
    def main(
        lr: float = 0.1,
        plan: rt.Plan = rt.Plan(batch_size=8, epochs=1),
        cluster: rt.Cluster = rt.Cluster(),
        run: rt.Run = rt.Run(),
    ):
        if lr > 1:
            raise rt.DataError("no [data]")
        return plan, cluster, run

    monkeypatch.setattr(sys, "argv", ["job.py", *flags])
    return rt.launch(main)


def test_launch_makes_a_flag_of_every_setting(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        launched(monkeypatch, "--help")
    listed = capsys.readouterr().out
    for kind in (rt.Plan, rt.Cluster, rt.Run):
        for name in kind.__dataclass_fields__:
            assert f"--{kind.__name__.lower()}.{name.replace('_', '-')}" in listed

    flags = (
        "--plan.epochs None --plan.steps 5 --plan.no-shuffle --cluster.workers 2 8 --cluster.resources CPU 2"
    )
    flags += " --run.name 007 --run.checkpoint-every 10m --run.log-every 3 --run.params size 3 --run.allow-changes data"
    assert launched(monkeypatch, *flags.split()) == (
        rt.Plan(batch_size=8, steps=5, shuffle=False),
        rt.Cluster(workers=(2, 8), resources={"CPU": 2}),
        rt.Run(name="007", checkpoint_every="10m", log_every=3, params={"size": 3}, allow_changes=["data"]),
    )


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--lr", "2"], 1, "DataError: no [data]"),
        (["--plan.batch-size", "0"], 2, "ConfigError: Plan.batch_size is 0"),
    ],
)
def test_launch_turns_an_error_into_one_message_and_a_status(monkeypatch, capsys, flags, status, message):
    with pytest.raises(SystemExit) as exit:
        launched(monkeypatch, *flags)
    assert (exit.value.code, capsys.readouterr().err.startswith(message)) == (status, True)


def test_training_in_this_process_without_tracking_imports_neither_ray_nor_mlflow(tmp_path):
    script = """
import sys, raytrainer as rt
assert "torch" not in sys.modules
from support.tasks import Mlp, table
rt.fit(Mlp, table(), plan=rt.Plan(batch_size=9, steps=2), cluster=rt.Cluster(workers=0), run=rt.Run(track=False))
print({"ray", "mlflow"} & sys.modules.keys())
"""
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, check=False
    )
    assert (ended.stdout.splitlines()[-1:], ended.stderr) == (["set()"], "")
