"""Workers copy the caller's float32 precision, through whichever of torch's two APIs it was set."""

import pytest
import torch

from raytrainer._core.numerics import Numerics

CALLERS = [
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.fp32_precision = 'ieee'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.mkldnn.conv.fp32_precision = 'bf16'",
]


@pytest.mark.parametrize("setting", CALLERS)
def test_a_worker_has_the_callers_precision_and_torchs_old_switches_still_answer(pool, setting):
    def precisions():
        cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
        operations = cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
        return [operation.fp32_precision for operation in operations]

    def as_the_caller(_):
        exec(setting, {"torch": torch})
        return Numerics.current(), precisions()

    def as_a_worker(_):
        numerics.adopt()
        adopted = precisions()
        with torch.backends.cudnn.flags(enabled=False):
            torch.get_float32_matmul_precision()
        return adopted, torch.backends.cuda.matmul.allow_tf32  # max-autotune reads this

    try:
        ((numerics, expected),) = pool.ask({0: as_the_caller})
        assert pool.ask({1: as_a_worker}) == [(expected, expected[0] == "tf32")]
    finally:
        pool.replace(0), pool.replace(1)
