import os

# Before torch is imported: ranks are forked from this process, and thread pools do not survive a fork.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # nor does CUDA, once it has been asked for its devices
# Only a test marked `gpu` sees the GPUs, so that no import starts CUDA here. xdist's workers inherit both values.
VISIBLE_GPUS = os.environ.setdefault("TESTS_VISIBLE_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Autograd starts a thread for each device at its first backward pass, and a process with one can't fork ranks. Fake
# tensors, which `inspect` and `prepare` use, make it believe in a device. So the first pass is here.
torch.zeros((), requires_grad=True).backward()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def _own_data_cache(tmp_path_factory):
    os.environ["HF_ASSETS_CACHE"] = str(tmp_path_factory.mktemp("assets"))


@pytest.fixture(autouse=True)
def _gpus_for_marked_tests(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_GPUS)
        if VISIBLE_GPUS == "all":
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if not torch.cuda.device_count():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture
def gsm8k():
    if not SHARED_DATA.is_dir():
        pytest.skip("GSM8K is not beside the checkout")
    return SHARED_DATA
