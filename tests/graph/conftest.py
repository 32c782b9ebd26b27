import pytest
import torch

from tests.support.dumps import device, gpu, recorded

__all__ = ["device", "gpu", "recorded"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)
