"""Notes that are merged on the way give every worker the bits that exact arithmetic gives, at any size."""

import math
import random
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raytrainer._data.steps import split_evenly
from raytrainer._engine.agreement import agree
from raytrainer._engine.buffers import Buffers
from raytrainer._engine.losses import ROWS, condense, means_from
from support.groups import connected, together

COUNT = 40
NAMES = [f"weight {number}" for number in range(COUNT)]


def agree_among(size, norms, values, weights):
    def find(group):
        own = split_evenly(COUNT, size)[group.rank]
        reduced = SimpleNamespace(
            packed=[torch.tensor([norms[at]], dtype=torch.float64) for at in own],
            trainable=NAMES,
            used={NAMES[at] for at in own if at % 2},
        )
        scalars = {at: {"loss": values[at]} | ({"rare": 0.5} if at == 37 else {}) for at in own}
        written = ["by all", *(NAMES[at] for at in own if at == 21)]
        buffers = Buffers(torch.nn.Module())
        return agree(
            group, reduced, scalars, [{ROWS: each} for each in weights], buffers, written, lambda: 38 in own
        )

    first, *others = together(find, connected(size))
    assert all(repr(other.terms) == repr(first.terms) and other.halt == first.halt for other in others)
    return first


@pytest.mark.parametrize("size", [1, 2, 3, 5, 9, 17, 33])
def test_the_agreement_is_exact(size):
    draw = random.Random(0)
    norms, weights = ([draw.random() * 10 ** draw.uniform(-3, 3) for _ in NAMES] for _ in range(2))
    values = [draw.gauss() for _ in NAMES]
    # These cancel, so a sum that was rounded on the way would lose all the others.
    values[0], values[-1], weights[-1] = 1e30, -1e30, weights[0]
    agreed = agree_among(size, norms, values, weights)

    def exact(numbers):
        return float(sum(map(Fraction, numbers)))

    assert agreed.grad_norm == math.sqrt(exact(norm * norm for norm in norms))
    assert means_from(*agreed.terms, None) == {
        "loss": (exact(v * w for v, w in zip(values, weights, strict=True)) / exact(weights), exact(weights)),
        "rare": (0.5, weights[37]),
    }
    assert (agreed.used, agreed.written, agreed.halt) == (set(NAMES[1::2]), {"by all", NAMES[21]}, True)
    assert size == 1 or len(agreed.terms[0]["loss"]) <= 3


def test_what_is_not_finite_on_one_worker_is_so_on_all():
    ones = [1.0] * COUNT
    agreed = agree_among(19, [*ones[1:], math.inf], [math.inf, *ones[2:], -math.inf], ones)
    assert agreed.grad_norm == math.inf
    assert math.isnan(means_from(*agreed.terms, None)["loss"].value)


@given(st.lists(st.lists(st.floats(-1e300, 1e300), max_size=5), max_size=5))
def test_sums_that_are_condensed_on_the_way_lose_no_bit(groups):
    exact = sum(Fraction(value) for group in groups for value in group)
    condensed = condense([part for group in groups for part in condense(group)])
    assert sum(map(Fraction, condensed)) == exact
    assert math.fsum(condensed) == float(exact)


def test_a_condensed_sum_is_short():
    assert len(condense([1 / number for number in range(1, 1025)])) <= 2
