"""Device and pinned memory: host bytes, marked through the storage of the tensors on them."""

import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch

POISON = 0xFF
POISONED_AT_FIRST = 4 << 20
"""Only the start of a large new block is poisoned, so that its other pages stay untouched."""


@contextmanager
def direct():
    """Run torch operators on the bytes themselves, at once."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Layout(NamedTuple):
    shape: tuple
    strides: tuple
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor):
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def nbytes(self):
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    def on(self, storage, offset=0):
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, offset, *self[:2])


class Block:
    """One allocation. Kernels hold the block, as real ones hold an address, and not its tensors."""

    def __init__(self, nbytes, stream=None, pool=None):
        self.bytes = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        self.bytes[:POISONED_AT_FIRST].fill_(POISON)
        self.stream, self.pool = stream, pool
        self.device = stream.device_index if stream else None
        """None for pinned memory."""
        self.recorded_streams = set()
        self.is_shared = False
        """A graph or another stream has used it, so a use after its free is possible."""

    def lend(self, layout, on_free):
        storage = self.bytes.untyped_storage()[: layout.nbytes]
        storage.block = self
        weakref.finalize(storage, on_free, self).atexit = False
        return layout.on(storage)

    def poison(self):
        self.bytes.fill_(POISON)


def block_of(tensor):
    if not torch._C._has_storage(tensor):
        return None
    return getattr(tensor.untyped_storage(), "block", None)


def device_of(tensor):
    """The index of the tensor's device, or None on the host."""
    return block.device if (block := block_of(tensor)) else None


def is_pinned(tensor):
    return (block := block_of(tensor)) is not None and block.device is None


def address_of(tensor):
    """The same bytes, in a tensor that does not keep them allocated."""
    if (block := block_of(tensor)) is None:
        return tensor
    alias = Layout.of(tensor).on(block.bytes.untyped_storage(), tensor.storage_offset())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def weak_reference(tensor):
    """A device tensor at the same address that does not keep it allocated, as engines make."""
    with direct():
        storage = block_of(tensor).bytes.untyped_storage()[:]
        storage.block = block_of(tensor)
        return Layout.of(tensor).on(storage, tensor.storage_offset())
