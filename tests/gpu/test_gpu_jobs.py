"""The example jobs' tasks train on GPUs through a kill."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pyarrow as pa
import pytest
import torch

from support.plain import assert_same_run, curve
from support.pool import Fault
from support.requirements import require


@pytest.fixture
def through_a_kill(on_gpu):
    """Returns the run that lost a worker, once it has ended in the bits of a calm one in this process."""
    torch.set_default_dtype(torch.float32)

    def train(task, rows, valid, **settings):
        run = partial(on_gpu, task, rows, valid, bitwise=True, shuffle=True, checkpoint_every=3, **settings)
        result = run(workers=(1, 2), faults=[Fault(9, "kill", (0,))])
        assert [(each.workers_after, each.step > 0) for each in result.recoveries] == [(1, True)]
        assert_same_run(result, run(), task, tolerance=0)
        return result

    return train


def test_digits(through_a_kill):
    require(find_spec("sklearn"), "scikit-learn")
    import digits

    train, valid = digits.load_digits()
    result = through_a_kill(
        partial(digits.Digits, 2e-3), train, valid, batch_size=64, micro_batch_size=16, epochs=2
    )
    assert result.metrics["valid/accuracy"] > 0.9


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_finetune_lm(through_a_kill, tmp_path, lora_rank):
    require(find_spec("transformers") and find_spec("peft"), "transformers and peft")
    import finetune_lm
    import transformers

    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    rows = pa.table({"tokens": [np.arange(row % 5, 9 + row % 7) for row in range(64)]})
    task = partial(finetune_lm.LanguageModel, str(tmp_path / "model"), 0.01, lora_rank)
    settings = {
        "batch_size": 8,
        "micro_batch_size": 4,
        "steps": 10,
        "validate_every": 5,
        "clip_grad_norm": 1.0,
    }
    first, last = curve(through_a_kill(task, rows, rows[:8], **settings), "valid/loss")
    assert last < first
