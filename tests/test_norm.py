import pytest
import torch
import torch.nn.functional as F

import chunkwise
import reference
from reference import FLOATS, assert_near, assert_same_gradients, leaves

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_results_and_gradients_match_the_reference(dtype, activation):
    inputs = leaves((2, 5, 128), (2, 5, 128), (128,), dtype=dtype)
    got = chunkwise.gated_rms_norm(*inputs, activation=activation, eps=0.25)
    want = reference.gated_norm(*inputs, getattr(F, activation), 0.25)
    assert_same_gradients([got], [want], inputs)


def test_it_needs_no_weight_and_reads_halves_of_one_tensor():
    (both,) = leaves((7, 2, 33))
    got, want = (f(*both.unbind(1)) for f in (chunkwise.gated_rms_norm, reference.gated_norm))
    assert_same_gradients([got], [want], [both])


def test_out_may_be_a_view_of_another_type():
    x, gate = torch.randn(2, 3, 16, dtype=torch.bfloat16)
    out = torch.empty(16, 3).T
    assert chunkwise.gated_rms_norm(x, gate, out=out) is out
    assert_near(out, reference.gated_norm(x, gate))


def test_a_second_derivative_raises_rather_than_being_zero():
    x, gate = leaves((3, 8), (3, 8))
    (d_x,) = torch.autograd.grad(chunkwise.gated_rms_norm(x, gate).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="gated_rms_norm has no second derivative"):
        (d_x.sum() + gate.sum()).backward()
