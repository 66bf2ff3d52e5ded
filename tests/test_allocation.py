"""Where results and scratch memory come from."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import chunkwise


def results():
    torch.manual_seed(1)
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 2, 70, 2, 32).bfloat16())
    state = torch.randn(2, 2, 32, 32).mT
    o, final = chunkwise.linear_attention(q, k, v, state=state, return_state=True)
    y, _ = chunkwise.causal_conv(torch.randn(2, 8, 5).mT, torch.randn(8, 4))
    ids = chunkwise.sample(torch.randn(3, 50), seed=1)
    return o, final, y, ids, *torch.autograd.grad(o, (q, k, v), v)


def test_results_are_the_same_with_and_without_deterministic_algorithms(device):
    torch.use_deterministic_algorithms(True, warn_only=True)
    filled = results()
    torch.use_deterministic_algorithms(False)
    for got, want in zip(results(), filled, strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_only_deterministic_algorithms_take_the_dispatcher_and_fill(device, deterministic):
    x = torch.ones(2, 3)
    torch.use_deterministic_algorithms(deterministic)
    with torch.autograd.profiler.profile() as profile:
        chunkwise.gated_rms_norm(x, x)
    seen = {event.name for event in profile.function_events}
    assert ("aten::new_empty_strided" in seen, "aten::fill_" in seen) == (deterministic,) * 2


def test_the_other_tests_see_the_default_path_with_new_memory_filled(device, monkeypatch):
    filled, fill = [], torch.UntypedStorage.fill_
    monkeypatch.setattr(torch.UntypedStorage, "fill_", lambda x, n: filled.append(fill(x, n)))
    x = torch.ones(2, 3)
    torch.use_deterministic_algorithms(False)
    y = chunkwise.gated_rms_norm(x, x)
    assert y.data_ptr() in [storage.data_ptr() for storage in filled]


def test_a_dispatch_mode_sees_the_result_being_made(device):
    made = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            made.append(function(*arguments, **keywords or {}))
            return made[-1]

    x = torch.ones(2, 3)
    torch.use_deterministic_algorithms(False)
    with Watch():
        y = chunkwise.gated_rms_norm(x, x)
    assert y.data_ptr() in [tensor.data_ptr() for tensor in tree_leaves(made)]


def test_a_result_has_its_arguments_subclass():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(2, 3)
    torch.use_deterministic_algorithms(False)
    assert type(chunkwise.gated_rms_norm(x.as_subclass(Tagged), x)) is Tagged


def test_a_result_made_in_inference_mode_is_an_inference_tensor(device):
    x = torch.ones(2, 3)
    torch.use_deterministic_algorithms(False)
    with torch.inference_mode():
        assert chunkwise.gated_rms_norm(x, x).is_inference()
