"""What a run says of a worker that keeps dying, and what it does where Ray lacks a private call."""

import ctypes
import os
import re
import signal
from functools import partial

import pytest
import ray
import ray.data
import torch

import raytrainer as rt
from raytrainer._ray import internals
from support.plain import assert_matches_plain, plain_loop
from support.tasks import Mlp, table


@pytest.mark.parametrize(
    ("end", "phase", "workers", "told"),
    [
        (partial(ctypes.string_at, 0), "in step", 1, r"crashed \(Segmentation fault\)"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            "validating",
            2,
            "left no crash report. So it was killed",
        ),
    ],
)
def test_a_row_that_kills_its_worker_is_named_with_the_phase_and_the_end(
    fit, tmp_path, end, phase, workers, told
):
    class Poisoned(Mlp):
        def compute_loss(self, batch):
            if 460 in batch["id"] and self.training == (phase == "in step"):
                end()
            return super().compute_loss(batch)

    with pytest.raises(rt.ClusterError) as failure:
        fit(Poisoned, table(600), table(600), workers=workers, shuffle=True, max_restarts=0)
    found = re.search(rf"Rank \d was {phase}( \d+)?, with rows (.*) of the data .*{told}", str(failure.value))
    assert found, str(failure.value)
    assert ("If memory ran out: Lower Plan.micro_batch_size" in str(failure.value)) == ("killed" in told)
    runs = [[int(edge) for edge in run.split("-")] for run in found[2].split(", ")]
    rows = {row for run in runs for row in range(run[0], run[-1] + 1)}
    assert 460 in rows
    if found[1]:
        seen = []
        spy = type(
            "Spy",
            (Mlp,),
            {"collate": lambda self, columns: seen.append(columns["id"]) or Mlp.collate(self, columns)},
        )
        fit(spy, table(600), shuffle=True, steps=int(found[1]))
        assert rows == {row for ids in seen[-4:] for row in ids}


def test_actors_go_back_and_skip_an_update_that_spoils_a_weight(fit):
    class Fragile(Mlp):
        def __init__(self):
            super().__init__()
            self.fragile = torch.nn.Parameter(torch.zeros(1))

        def compute_loss(self, batch):
            return super().compute_loss(batch) + (self.fragile * 1e9 * (batch["id"][0] // 12 == 3)).sum()

        def configure_optimizers(self, total_steps):
            return torch.optim.SGD(
                [{"params": self.net.parameters()}, {"params": [self.fragile], "lr": 1e300}], 0.1
            )

    result = fit(
        Fragile, table(), epochs=1, workers=2, on_nonfinite="skip", checkpoint_every=2, max_restarts=0
    )
    assert_matches_plain(result, Fragile, plain_loop(Fragile, table(), epochs=1, skip=[4]))


def test_without_rays_private_calls_a_run_only_loses_features_and_says_which(fit, monkeypatch, caplog):
    def missing(name):
        raise ImportError(name)

    class Public:
        """A data set that shows only its public names."""

        def __init__(self, dataset):
            self.iter_internal_ref_bundles = dataset.iter_internal_ref_bundles

    execute = internals.execute
    internals._warn.cache_clear()
    monkeypatch.setattr(internals, "import_module", missing)
    monkeypatch.setattr(internals, "execute", lambda dataset: execute(Public(dataset)))
    result = fit(Mlp, ray.data.from_arrow(table()).map_batches(lambda rows: rows), workers=2)
    assert_matches_plain(result, Mlp, plain_loop(Mlp, table()))
    with internals.starting_privately(), internals.delaying_tune_shutdown() as in_a_trial:
        assert (in_a_trial, internals.number_of_this_block()) == (False, 0)
    warnings = [each for each in caplog.messages if "lacks a private call" in each]
    assert len(warnings) == len(set(warnings))
    for feature in (
        "notice goes unseen",
        "every network interface",
        "data pipeline",
        "trial that Tune stops",
    ):
        assert sum(feature in each for each in warnings) == 1
