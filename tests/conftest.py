import os

import pytest
import torch

pytest.register_assert_rewrite("reference")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def filling(allocate):
    """Sets every bit of a new tensor, which is NaN or -1, so that a missed element is seen."""

    def allocate_and_fill(*arguments):
        tensor = allocate(*arguments)
        # Tests count launches with the profiler, and some span gigabytes that they never touch.
        if not torch.autograd._profiler_enabled() and tensor.untyped_storage().nbytes() < 1 << 28:
            tensor.untyped_storage().fill_(0xFF)
        return tensor

    return allocate_and_fill


# By default, results and scratch memory come from these two functions.
for name in "_empty_strided_cpu", "_empty_strided_cuda":
    setattr(torch._C._dynamo.guards, name, filling(getattr(torch._C._dynamo.guards, name)))


@pytest.fixture(autouse=True)
def repeatable():
    torch.manual_seed(1)
    # Deterministic algorithms take torch's dispatcher instead, which fills every new tensor.
    torch.use_deterministic_algorithms("CHUNKWISE_TEST_DETERMINISTIC" in os.environ, warn_only=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """Runs a test once per device, with that device as torch's default."""
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu(request):
    """Like `device`, for tests that only make sense on a GPU."""
    with torch.device(request.param):
        yield
