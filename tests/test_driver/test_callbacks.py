"""Callbacks hear of everything in order, and may stop the run."""

from functools import partial

import pytest

import raytrainer as rt
from support.plain import assert_same_run, interrupted
from support.tasks import Mlp, table


def outline(events):
    """Saves end in the background, so their place among the others varies."""
    names = [f"{type(event).__name__} {event.step}" for event in events]
    return [name for name in names if not name.startswith("CheckpointSaved")]


def test_events_come_in_order_with_counters_already_advanced(fit):
    events = []
    result = fit(Mlp, table(24), table(3), callbacks=[events.append], workers=2)
    epoch = ["EpochStarted {0}", "StepEnded {1}", "StepEnded {2}", "Validated {2}", "EpochEnded {2}"]
    expected = [line.format(start, start + 1, start + 2) for start in (0, 2) for line in epoch]
    assert outline(events) == ["RunStarted 0", *expected, "RunEnded 4"]
    assert (events[-2].path, events[-1].reason) == (result.checkpoint, "completed")


def test_a_stop_ends_the_run_with_its_reason_validated_and_saved(fit):
    def enough(event):
        return rt.Stop("enough") if isinstance(event, rt.events.StepEnded) and event.step == 3 else None

    events = []
    result = fit(Mlp, table(), table(3), callbacks=[enough, events.append])
    assert (result.reason, result.steps, "step-00000003" in result.checkpoint) == ("enough", 3, True)
    assert outline(events)[-3:] == ["Validated 3", "EpochEnded 3", "RunEnded 3"]


def test_a_callback_that_raises_fails_the_run_and_the_others_still_hear_the_ends(fit):
    def broken(event):
        if event.step == 2:
            raise ValueError("my own bug")

    events = []
    with pytest.raises(
        rt.TaskError, match=r"(?s)callback broken, on StepEnded, raised ValueError.*my own bug"
    ):
        fit(Mlp, table(), callbacks=[broken, events.append])
    assert outline(events)[-3:] == ["StepEnded 2", "EpochEnded 2", "RunEnded 2"]
    assert events[-1].reason == "failed"


def test_a_callbacks_state_is_checkpointed(fit):
    class Counting:
        steps = ()

        def __call__(self, event):
            self.steps += (event.step,) * isinstance(event, rt.events.StepEnded)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    run, counting = partial(fit, Mlp, table(), name="run"), Counting()
    interrupted(run, 7, callbacks=[Counting()])
    run(callbacks=[print, counting])
    assert counting.steps == tuple(range(1, 11))


def test_a_typo_in_a_callback_at_a_validation_costs_no_step(fit):
    def typo(event):
        return event.metrics["val_loss"] if isinstance(event, rt.events.Validated) else None

    run, events = partial(fit, Mlp, table(), table(9)), []
    with pytest.raises(rt.TaskError, match="val_loss"):
        run(name="run", callbacks=[typo])
    assert_same_run(run(name="run", callbacks=[events.append]), run(), Mlp)
    assert events[0].step == 5
