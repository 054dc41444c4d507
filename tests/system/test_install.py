"""The package as a user gets it, outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from support.processes import ROOT, python_without_raytrainer

pytestmark = pytest.mark.slow

TRAIN = """
import pyarrow as pa, torch, raytrainer as rt

class Line(rt.Task):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(()))
    def compute_loss(self, batch):
        return (self.slope * batch["x"] - 3 * batch["x"]).square().mean()
    def configure_optimizers(self, total_steps):
        return torch.optim.SGD(self.parameters(), 0.25)

run = rt.Run(name="line", storage="runs", track=False)
result = rt.fit(Line, pa.table({"x": [1.0, -1.0]}), plan=rt.Plan(batch_size=2, epochs=20), run=run)
print(rt.__file__, f"slope {rt.load(Line, result.checkpoint).slope.item():.2f}")
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_gives_the_import_the_command_and_a_run(route, tmp_path):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source = tmp_path / "source"
    for name in run("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if route == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, source)
        (package,) = tmp_path.glob("raytrainer-*-py3-none-any.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "--message=All")
        package = f"git+{source.as_uri()}"
    python = python_without_raytrainer(tmp_path / "environment")
    run(python, "-m", "pip", "install", "--ignore-installed", *offline, package)
    shutil.rmtree(source)

    module, slope = run(python, "-c", TRAIN).splitlines()[-1].split(" ", 1)
    assert (module.startswith(str(tmp_path / "environment")), slope) == (True, "slope 3.00")
    assert "finished" in run(python.with_name("raytrainer"), "list", "--storage=runs")
