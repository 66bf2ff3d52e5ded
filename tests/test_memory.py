"""Tensors that lie very far into their memory, or at its very edge."""

import ctypes
import mmap

import pytest
import torch

import chunkwise
from chunkwise import Gate, Pool
from reference import FLOATS

FAR = 1 << 31


@pytest.fixture
def untouched_memory():
    """Without the NaN fill, the pages of a huge tensor that no test writes cost nothing."""
    torch.use_deterministic_algorithms(False)


def step(x, taps, gate, conv_states, states, slots):
    gates = dict(log_decay=-x[..., :2].abs(), beta=x[..., 2:4].sigmoid(), normalize_qk=True)
    pools = dict(conv_state=Pool(conv_states, slots), state=Pool(states, slots))
    return chunkwise.decode_step(x, taps, gate, **pools, **gates)


@pytest.mark.usefixtures("device", "untouched_memory")
@pytest.mark.parametrize("tokens", [1, 70])
def test_the_last_slots_of_huge_pools_work_as_those_of_small_ones(tokens):
    # Engines keep both of a slot's states in one page.
    sizes = [3 * 512, 2 * 128 * 128]
    pages = torch.empty(FAR // sum(sizes) + 4, sum(sizes), dtype=torch.bfloat16)
    small = pages[-3:].normal_().clone()
    before = small.clone()
    shapes = (2, tokens, 512), (512, 4), (2, tokens, 2, 128)
    inputs = [torch.randn(shape).bfloat16() for shape in shapes]

    def run(pages):
        conv_states, states = pages.split(sizes, 1)
        views = conv_states.unflatten(1, (3, 512)).mT, states.unflatten(1, (2, 128, 128)).mT
        return step(*inputs, *views, len(pages) - torch.tensor([1, 3], dtype=torch.int32))

    assert torch.equal(run(pages), run(small))
    assert torch.equal(pages[-3:], small)
    assert (small != before).any(1).tolist() == [True, False, True]


@pytest.mark.usefixtures("device", "untouched_memory")
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_batch_row_may_start_beyond_32_bit_offsets(tokens):
    far = torch.empty_strided((2, tokens, 384), (FAR + 8, 384, 1), dtype=torch.bfloat16)
    near, taps = far.normal_().contiguous(), torch.randn(384, 4).bfloat16()

    def run(x):
        q, k, v = x.unflatten(2, (3, 1, 128)).unbind(2)
        return [
            chunkwise.causal_conv(x, taps)[0],
            chunkwise.linear_attention(q, k, v, log_decay=-x[..., :1].abs())[0],
            chunkwise.gated_rms_norm(q, v),
            chunkwise.sample(x[:, 0], seed=1),
        ]

    for got, want in zip(run(far), run(near), strict=True):
        torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-2)


def against_a_wall(tensor, at_end):
    """A copy that ends at, or starts behind, a page which it is fatal to touch."""
    page = mmap.PAGESIZE
    inner = -(-tensor.nbytes // page) * page
    memory = mmap.mmap(-1, inner + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for wall in (start, start + page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(wall), ctypes.c_size_t(page), 0) == 0
    offset = page + (inner - tensor.nbytes if at_end else 0)
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    return flat.view(tensor.shape).copy_(tensor)


def every_operation(place, dim, tokens):
    """All results and gradients, from tensors that have each been through `place`."""
    torch.manual_seed(2)

    def differentiated(function, *shapes):
        inputs = [place(torch.rand(shape)).requires_grad_() for shape in shapes]
        results = function(*inputs)
        upstream = [place(torch.rand(result.shape)) for result in results]
        return [*results, *torch.autograd.grad(results, inputs, upstream)]

    def attend(q, k, v, decay, beta, state, a_log):
        gates = dict(log_decay=decay, gate=Gate(a_log), beta=beta, normalize_qk=True)
        return chunkwise.linear_attention(q, k, v, **gates, state=state.mT, return_state=True)

    def convolve(x, taps, bias, state):
        x = x if x.shape[2] == dim else x.mT
        return chunkwise.causal_conv(x, taps, bias, state=state, return_state=True)

    rows, results = (1, tokens, 1, dim), []
    for decay in (rows, rows[:3]):
        results += differentiated(attend, *[rows] * 3, decay, rows[:3], (1, 1, dim, dim), (1,))
    for x in ((1, tokens, dim), (1, dim, tokens)):
        results += differentiated(convolve, x, (dim, 4), (dim,), (1, dim, 3))
    results += differentiated(lambda *x: [chunkwise.gated_rms_norm(*x)], rows, rows, (dim,))

    shapes = (1, tokens, 4 * dim), (4 * dim, 4), (1, tokens, 2, dim), (1, 4 * dim, 3)
    pooled = [place(torch.rand(shape)) for shape in (*shapes, (1, 2, dim, dim))]
    x, weight, out = (place(torch.rand(count, dim)) for count in (tokens, 9, tokens))
    return [
        *results,
        step(*pooled, None),
        *pooled,
        chunkwise.min_p_renorm(x, 0.5, out=out),
        chunkwise.sample(x, seed=1),
        chunkwise.interleaved_linear(x, weight, offset=1, width=2, period=3),
    ]


# The kernel emulator holds the GPU's kernels to the same bounds.
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dim", [48, 60, 100])
@pytest.mark.parametrize("tokens", [1, 37])
def test_the_cpu_touches_nothing_outside_an_argument(dtype, dim, tokens):
    want = every_operation(lambda x: x.to(dtype), dim, tokens)
    for at_end in (True, False):
        got = every_operation(lambda x, end=at_end: against_a_wall(x.to(dtype), end), dim, tokens)
        assert all(torch.equal(a, b) for a, b in zip(got, want, strict=True))


@pytest.mark.usefixtures("device")
def test_countless_empty_rows_take_no_time():
    x, taps = torch.empty(1 << 50, 0, 2, requires_grad=True), torch.ones(2, 4, requires_grad=True)
    y, _ = chunkwise.causal_conv(x, taps)
    d_x, d_taps = torch.autograd.grad(y, (x, taps), y.detach())
    assert d_x.shape == x.shape and not d_taps.any()
    assert chunkwise.min_p_renorm(torch.empty(1 << 50, 0), 0.5).shape == (1 << 50, 0)
