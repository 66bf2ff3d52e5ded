"""Threads, processes, streams and graphs."""

import ctypes
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import chunkwise


def run_python(source, **variables):
    """The output of a fresh interpreter."""
    command, environment = [sys.executable, "-c", textwrap.dedent(source)], os.environ | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def layer_inputs(tokens=200):
    return torch.randn(1, tokens, 3 * 4 * 128).bfloat16(), torch.randn(3 * 4 * 128, 4).bfloat16()


def layer(x, taps, conv_state=None, state=None, **packing):
    y, _ = chunkwise.causal_conv(x, taps, activation="silu", state=conv_state, **packing)
    q, k, v = y.unflatten(2, (3, 4, 128)).unbind(2)
    options = dict(beta=x[..., :4], beta_sigmoid_scale=1.0, log_decay=-x[..., 4:8].abs())
    o, _ = chunkwise.linear_attention(q, k, v, **options, normalize_qk=True, state=state, **packing)
    return chunkwise.gated_rms_norm(o, v)


def test_trace_lists_what_ran_inside_it(device):
    x, taps = layer_inputs()
    with chunkwise.trace() as outer:
        with chunkwise.trace() as inner:
            layer(x, taps)
        chunkwise.causal_conv(x, taps.requires_grad_())[0].sum().backward()
        with pytest.raises(ValueError, match="weight"):
            chunkwise.causal_conv(x, x)
    layer(x, taps)
    assert [call.op for call in inner] == ["causal_conv", "linear_attention", "gated_rms_norm"]
    assert [call.op for call in outer[3:]] == ["causal_conv", "causal_conv_backward"]
    assert outer[:3] == inner
    assert all(call.backend == device and call.kernel and call.copied == () for call in outer)


def test_the_thread_count_does_not_change_a_bit():
    inputs, before, results = layer_inputs(600), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(layer(*inputs))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


def test_fresh_threads_may_call_at_once(device):
    inputs = [layer_inputs() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda arguments: layer(*arguments), inputs))
    assert all(torch.equal(got, layer(*x)) for got, x in zip(results, inputs, strict=True))


def test_a_thread_without_a_context_keeps_the_first_gpus(gpu):
    driver, (x, taps) = ctypes.CDLL("libcuda.so.1"), layer_inputs()
    out = torch.empty_like(x)

    def current_context():
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def call():
        before = current_context()
        chunkwise.causal_conv(x, taps, out=out)
        return before, current_context()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(call).result() == (None, current_context())


def test_other_threads_run_during_a_call():
    # With so long a switch interval, the other thread runs only where this one lets go of the GIL.
    x, taps = layer_inputs(2000)
    out, go, interval = torch.empty_like(x), threading.Event(), sys.getswitchinterval()
    seen = []
    other = threading.Thread(target=lambda: seen.append(go.wait()))
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        for _ in range(200):
            if not seen:
                chunkwise.causal_conv(x, taps, out=out)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_calls_use_torchs_threads_and_survive_a_fork():
    output = run_python("""
        import os, signal, torch, chunkwise

        torch.set_num_threads(1)
        x, taps = torch.ones(4, 1024, 512), torch.ones(512, 4)
        for count in (1, 3):
            torch.set_num_threads(count)
            before = len(os.listdir("/proc/self/task"))
            y, _ = chunkwise.causal_conv(x, taps)
            print(len(os.listdir("/proc/self/task")) - before, flush=True)
        if os.fork() == 0:
            signal.alarm(60)
            again, _ = chunkwise.causal_conv(x, taps)
            os._exit(0 if (again.numpy() == y.numpy()).all() else 1)
        print(os.wait()[1])
    """)
    assert output.split() == ["0", "2", "0"]


def test_the_cpu_needs_no_gpu_nvrtc_or_transformers():
    source = """
        import sys
        sys.modules["transformers"] = None
        import torch, chunkwise
        from chunkwise.compat import causal_conv1d, fla, helion, lfm3, mindspeed, mmgp, tokenspeed

        print(chunkwise.causal_conv(torch.ones(1, 2, 1), torch.ones(1, 2))[0].flatten().tolist())
        print(chunkwise._native.can_use_gpu(0), mmgp.available(torch.bfloat16, 128))
        try:
            chunkwise.patch_transformers()
        except ImportError as error:
            print(error)
    """
    lines = run_python(source, CUDA_VISIBLE_DEVICES="", CHUNKWISE_NVRTC=os.devnull).splitlines()
    assert lines[:2] == ["[1.0, 2.0]", "False False"]
    assert "needs transformers" in lines[2]


def test_a_gpu_call_says_that_nvrtc_is_missing(gpu, tmp_path):
    source = """
        import torch, chunkwise
        try:
            chunkwise.gated_rms_norm(*torch.ones(2, 8, device="cuda"))
        except RuntimeError as error:
            print(error)
    """
    assert "NVRTC" in run_python(source, CHUNKWISE_NVRTC=str(tmp_path / "libnvrtc.so"))


def test_a_call_queues_behind_the_work_on_a_side_stream(gpu):
    x, taps = layer_inputs()
    want, late = layer(x, taps), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        got = layer(late.copy_(x), taps)
        assert not side.query(), "the call waited for the GPU"
    side.synchronize()
    assert torch.equal(got, want)


def test_a_graph_replays_with_other_inputs_and_offsets(gpu):
    (x, taps), offsets = layer_inputs(), torch.tensor([0, 100, 200])
    step = torch.tensor(0)

    def run():
        y = layer(x, taps, cu_seqlens=offsets)
        return y, chunkwise.sample(y[0].flatten(1), seed=1, offset=step)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()
    x.normal_()
    offsets.copy_(torch.tensor([0, 7, 190]))
    step += 1
    graph.replay()
    assert all(torch.equal(got, want) for got, want in zip(results, run(), strict=True))


@pytest.mark.parametrize(
    ("tokens", "cuts"), [(4, [0, 1, 1, 3]), (300, [0, 1, 70, 290])], ids=["decode", "prefill"]
)
def test_a_graph_replays_with_other_slots(gpu, tokens, cuts):
    (x, taps), offsets = layer_inputs(tokens), torch.tensor([0, 2, tokens, tokens])
    read, write = torch.tensor([[0, 1, -1]] * 2)
    pools = torch.randn(6, 3, len(taps)).bfloat16().mT, torch.randn(6, 4, 128, 128)

    def run(*states):
        conv_state, state = (chunkwise.Pool(slots, read, write) for slots in states)
        return layer(x, taps, conv_state, state, cu_seqlens=offsets)

    run(*pools)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = run(*pools)
    for table, values in [(offsets, cuts), (read, [-1, 4, 3]), (write, [5, 4, 2])]:
        table.copy_(torch.tensor(values))
    twins = [slots.clone() for slots in pools]
    graph.replay()
    assert torch.equal(got, run(*twins))
    assert all(map(torch.equal, pools, twins))


@pytest.mark.parametrize("length", [1, 700])
def test_batch_invariant_bits_ignore_the_neighbours(device, length):
    (x, taps), offsets = (
        layer_inputs(length + 300),
        torch.tensor([0, 37, 37 + length, 300 + length]),
    )
    assert chunkwise.set_batch_invariant(True) is False
    try:
        alone, packed = layer(x[:, 37 : 37 + length], taps), layer(x, taps, cu_seqlens=offsets)
    finally:
        assert chunkwise.set_batch_invariant(False) is True
    assert torch.equal(alone, packed[:, 37 : 37 + length])
    with pytest.raises(TypeError, match="`enabled` must be a bool, got str"):
        chunkwise.set_batch_invariant("off")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two CUDA devices")
def test_a_call_runs_on_its_tensors_device_and_leaves_the_current_one():
    inputs = layer_inputs()
    first, second = (layer(*(x.cuda(index) for x in inputs)) for index in (0, 1))
    assert (torch.cuda.current_device(), second.device.index) == (0, 1)
    assert torch.equal(first.cpu(), second.cpu())
