import pytest
import torch
import torch.nn.functional as F

import chunkwise
from reference import FLOATS, assert_near

pytestmark = pytest.mark.usefixtures("device")
LAYOUT = dict(offset=64, width=128, period=256)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("heads", [None, range(1, 3), range(2, 2)])
@pytest.mark.parametrize("leading", [(), (2, 70)])
def test_it_equals_the_columns_of_the_whole_product(dtype, heads, leading):
    x, weight, bias = (torch.randn(s, dtype=dtype) for s in [(*leading, 96), (768, 96), (768,)])
    chosen = range(3) if heads is None else heads
    columns = [256 * head + 64 + column for head in chosen for column in range(128)]
    want = F.linear(x.double(), weight.double(), bias.double())[..., columns]
    assert_near(chunkwise.interleaved_linear(x, weight, bias, **LAYOUT, heads=heads), want)


def test_it_runs_with_gradients_on_but_has_none_to_give():
    y = chunkwise.interleaved_linear(torch.ones(8), torch.ones(256, 8).requires_grad_(), **LAYOUT)
    assert y.tolist() == [8] * 128
    with pytest.raises(NotImplementedError, match="interleaved_linear is for inference"):
        y.sum().backward()
