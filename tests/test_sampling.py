import math

import pytest
import torch

import chunkwise
from reference import FLOATS, assert_near

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("dtype", FLOATS)
def test_min_p_cuts_each_row_at_its_own_share(dtype):
    probs = torch.tensor([1 / 8, 1 / 2, 1 / 8, 1 / 4], dtype=dtype).expand(3, 4)
    want = torch.tensor([[1 / 8, 1 / 2, 1 / 8, 1 / 4], [0, 2 / 3, 0, 1 / 3], [0, 1, 0, 0]])
    got = chunkwise.min_p_renorm(probs, torch.tensor([0.25, 0.5, 1.0]), pdl=True)
    assert got.dtype == dtype
    assert_near(got, want)
    assert_near(chunkwise.min_p_renorm(probs, 0.5, out=torch.empty(3, 4)), want[1].expand(3, 4))


def test_min_p_runs_with_gradients_on_but_has_none_to_give():
    kept = chunkwise.min_p_renorm(torch.tensor([[0.75, 0.25]], requires_grad=True), 0.5)
    assert kept.tolist() == [[1, 0]]
    with pytest.raises(NotImplementedError, match="min_p_renorm is for inference"):
        kept.sum().backward()


def test_draws_follow_the_softmax_after_temperature_and_min_p():
    logits = 0.5 * torch.tensor([1.0, 6, 0.1, 3]).log().expand(20_000, 4)
    counts = chunkwise.sample(logits, temperature=0.5, min_p=0.05, seed=3).bincount(minlength=4)
    assert counts[2] == 0
    assert (counts / 20_000).tolist() == pytest.approx([0.1, 0.6, 0, 0.3], abs=0.012)


def test_tensors_and_numbers_give_the_same_draws():
    logits = torch.randn(4, 5000, requires_grad=True)
    parameters = {
        "temperature": [1.0, 0.0, 2.0, 0.5],
        "min_p": [0.0, 0.5, 0.25, 0.125],
        "seed": [5, -6, 1 << 40, 8],
        "offset": [0, 1, 2, 1 << 35],
    }
    out = torch.empty(4, dtype=torch.int64)
    chunkwise.sample(logits, **{name: torch.tensor(x) for name, x in parameters.items()}, out=out)
    for row in range(4):
        numbers = {name: x[row] for name, x in parameters.items()}
        assert chunkwise.sample(logits[row, None], **numbers) == out[row]
    assert out[1] == logits[1].argmax()


def test_a_seed_is_taken_modulo_two_to_the_64():
    def draws(seed, offset=0):
        return chunkwise.sample(torch.zeros(8, 1000), seed=seed, offset=offset).tolist()

    assert draws(-1) == draws(2**64 - 1) == draws(2**70 - 1)
    assert draws(2) != draws(-1) != draws(-1, offset=1)


def test_a_row_without_a_distribution_gives_minus_one():
    logits = torch.tensor([[math.nan, 0], [math.inf, 0], [-math.inf] * 2, [-math.inf, 0]])
    ids = chunkwise.sample(logits, seed=0)
    assert (ids.dtype, ids.tolist()) == (torch.int64, [-1, -1, -1, 1])
