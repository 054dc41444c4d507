"""A save copies the optimizer state from the GPU during the next step."""

import pytest

from support.held_copies import SAVED_STEPS, fit_and_check, hold_copies


@pytest.mark.parametrize(("through", "offload"), [(None, False), ("tensors", False), (None, True)])
def test_a_copy_that_is_held_up_has_its_steps_state(on_gpu, monkeypatch, through, offload):
    counts = hold_copies(monkeypatch.setattr)
    assert fit_and_check(on_gpu, through, offload_optimizer=offload)[1] == SAVED_STEPS
    assert counts == [8] * 3
