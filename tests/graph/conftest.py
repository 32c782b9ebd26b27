from tests.support.dumps import device, gpu, recorded

__all__ = ["device", "gpu", "recorded"]
