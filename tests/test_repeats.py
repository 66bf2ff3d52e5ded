"""Calls that come again and again at the same addresses, which the library replays from a graph."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import chunkwise

# Enough for a call to be captured, and then replayed.
ROUNDS = 12


@pytest.fixture
def inputs(gpu):
    """q, k, v, the decay and beta, of a length that is split over time."""
    vectors = [torch.randn(1, 2500, 2, 128).bfloat16() for _ in range(3)]
    return [x.requires_grad_() for x in (*vectors, -torch.rand(1, 2500, 2), torch.rand(1, 2500, 2))]


def step(inputs, **options):
    q, k, v, log_decay, beta = inputs
    o, _ = chunkwise.linear_attention(
        q, k, v, log_decay=log_decay, beta=beta, normalize_qk=True, **options
    )
    return o.detach(), *torch.autograd.grad(o, inputs, q.detach())


def on_cpu(results):
    return [x.cpu() for x in results]


def afresh(inputs, **options):
    """The results of a call on copies, which nothing has been captured for."""
    return on_cpu(step([x.detach().clone().requires_grad_() for x in inputs], **options))


def assert_same(got, want):
    assert all(torch.equal(a, b) for a, b in zip(got, want, strict=True))


def warm(inputs, **options):
    for _ in range(ROUNDS):
        step(inputs, **options)


def launches_and_kernels(inputs):
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiled:
        step(inputs)
        torch.cuda.synchronize()
    names = [event.name for event in profiled.events()]
    return names.count("cuLaunchKernelEx"), sum(name.startswith("attention_") for name in names)


def test_a_repeated_step_runs_the_same_kernels_without_launching_each(inputs):
    # No other test has this length, so nothing has been captured for it.
    inputs = [x.detach()[:, :2499].requires_grad_() for x in inputs]
    assert launches_and_kernels(inputs) == (8, 8)
    with chunkwise.trace() as calls:
        warm(inputs)
    assert calls == calls[:2] * ROUNDS
    assert launches_and_kernels(inputs) == (0, 8)


def test_a_repeated_step_sees_new_values_offsets_and_options(inputs):
    offsets = torch.tensor([0, 2400, 2500])
    warm(inputs, cu_seqlens=offsets)
    inputs[2].detach().neg_()
    offsets[1] = 70
    for scale in (None, 0.5):
        got = on_cpu(step(inputs, cu_seqlens=offsets, scale=scale))
        assert_same(got, afresh(inputs, cu_seqlens=offsets, scale=scale))


def test_a_repeated_step_survives_its_memory_being_returned(inputs):
    want = afresh(inputs)
    for _ in range(3 * ROUNDS):
        assert_same(on_cpu(step(inputs)), want)
        torch.cuda.empty_cache()


def test_making_and_dropping_graphs_never_waits_for_the_gpu(inputs):
    step(inputs)
    torch.cuda._sleep(5_000_000_000)
    for scale in (1.0, 2.0, 2.0):
        warm(inputs, scale=scale)
    assert not torch.cuda.current_stream().query()
    assert_same(on_cpu(step(inputs, scale=2.0)), afresh(inputs, scale=2.0))


def test_repeats_inside_a_capture_stay_in_it(inputs):
    with torch.cuda.stream(torch.cuda.Stream()):
        step(inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for scale in (1.0, 2.0):
            warm(inputs, scale=scale)
        results = step(inputs, scale=2.0)
    inputs[2].detach().neg_()
    graph.replay()
    assert_same(on_cpu(results), afresh(inputs, scale=2.0))
