import pytest
import torch

pytest.register_assert_rewrite("reference")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(autouse=True)
def repeatable():
    torch.manual_seed(1)
    # This also fills every new tensor with NaN, so an element that a kernel misses is seen.
    torch.use_deterministic_algorithms(True, warn_only=True)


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
