"""What a worker's process does as it starts. It is not forked here, so that it makes its own imports."""

import gc
import sys

import pytest
import torch

import raytrainer as rt
from support.plain import curve
from support.pool import split_settings
from support.tasks import Mlp, table

pytestmark = pytest.mark.slow


def test_an_actors_garbage_collections_skip_its_imports_but_not_its_task(tmp_path):
    class Inspecting(Mlp):
        def compute_loss(self, batch):
            visited = set(map(id, gc.get_objects()))
            imports = {id(torch), id(sys.modules["torch._dynamo"])}
            seen = {"task": float(id(self) in visited), "imports": float(len(imports & visited))}
            return {"loss": super().compute_loss(batch), **seen}

    result = rt.fit(Inspecting, table(), **split_settings(tmp_path, {"workers": 1, "steps": 1}))
    assert (curve(result, "train/task"), curve(result, "train/imports")) == ([1], [0])
