"""The code in the README and the docs runs as it is printed: each page's blocks in turn, as one script."""

import os
import re
import sys

import pytest

from support.processes import ROOT, Child

CODE = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize(
    "page",
    ["README.md", *(pytest.param(page, marks=pytest.mark.slow) for page in CODE if page != "README.md")],
)
def test_a_pages_code_runs(page, tmp_path, home):
    (tmp_path / "job.py").write_text(CODE[page])
    env = os.environ | {"HOME": str(home)}
    with Child([sys.executable, "job.py"], tmp_path / "output", cwd=tmp_path, env=env) as script:
        assert script.process.wait(240) == 0, script.output
    assert page != "README.md" or script.output.endswith("slope 3.0\n")
