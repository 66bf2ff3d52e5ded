"""These tests need the packages that `scripts/test-engines` installs, and run only through it."""

import pytest

pytest.register_assert_rewrite("vllm_server")
