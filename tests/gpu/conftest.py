"""These tests compare a CUDA device with the CPU. FAIRGRID_TEST_DEVICE=cpu runs their code without one."""

import os

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device with JAX


@pytest.fixture(scope="session", autouse=True)
def device():
    import torch

    name = os.environ.get("FAIRGRID_TEST_DEVICE")
    if not name and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return name or "cuda"


@pytest.fixture
def set_tf32(monkeypatch):
    """Set whether float32 convolutions may round their inputs to TF32, which PyTorch allows by default."""
    import torch

    return lambda is_allowed: monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_allowed)
