import os

import pytest
import torch

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic mode
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined

if os.environ.get("FASTHEADS_TEST_PUBLIC"):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_after_autograd_keyset", "_is_any_autocast_enabled"):
            patch.delattr(torch._C, name)
        import fastheads  # noqa: F401

pytest.register_assert_rewrite("comparison")

import targets
from fastheads.ops import fast_path


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    fast_path.forget_plans()  # the last test may have emulated a GPU


def _target_fixture(*backends):
    @pytest.fixture(params=targets.available(backends), ids=str)
    def fixture(request, monkeypatch):
        with request.param.activate(monkeypatch):
            yield request.param

    return fixture


# Each runs a test on every back end that has the op: on the GPU if there is one, else emulated.
target = _target_fixture("cpu", "reference", "cuda")
pointwise_target = _target_fixture("cpu", "reference", "triton")
cpu_target = _target_fixture("cpu")
cuda_target = _target_fixture("cuda")
triton_target = _target_fixture("triton")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
