"""The words of memory that must change when a tensor's layout or address changes.

No offset is assumed. Each is found by experiment on tensors of our own, and then checked against every kind of
change that it has to reveal. If that fails, it warns, `layout()` is None, and callers use the ordinary accessors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from graphtrack.compat import address_space
from graphtrack.compat.address_space import TYPE, WORD, Experiment, Stages, block, changed, read

MAX_RANK = 5  # a TensorImpl keeps more sizes than this out of line


@dataclass(frozen=True, slots=True)
class Offsets:
    impl: int  # in the Python tensor
    impl_fields: tuple[int, ...]  # storage, autograd metadata, rank, offset, dtype, dispatch keys
    sizes: int
    strides: int
    autograd: int  # in the TensorImpl
    requires_grad: tuple[int, int]  # in the AutogradMeta: the flag, and `grad_fn`
    data: int  # in the StorageImpl

    def storage_words(self, storage: torch.UntypedStorage) -> range:
        """Its address, and its deleter, which changes when a lazy clone begins to share the bytes."""
        return range(storage._cdata + self.data, storage._cdata + self.data + 2 * WORD, WORD)

    def address_words(self, tensor: torch.Tensor) -> Stages:
        """Those of `tensor_words` that `data_ptr()` depends on."""
        storage, _, _, offset, dtype, _ = (tensor._cdata + field for field in self.impl_fields)
        return [[id(tensor) + TYPE, id(tensor) + self.impl], [storage, offset, dtype], [read(storage) + self.data]]

    def tensor_words(self, tensor: torch.Tensor) -> Stages:
        at, impl, dimensions = id(tensor), tensor._cdata, range(0, WORD * tensor.dim(), WORD)
        fields = (*self.impl_fields, *(start + step for start in (self.sizes, self.strides) for step in dimensions))
        autograd = read(impl + self.autograd)
        last = [
            *self.storage_words(tensor.untyped_storage()),
            *(autograd + at for at in self.requires_grad if autograd),
        ]
        return [[at + TYPE, at + self.impl], [impl + offset for offset in fields], last]


def can_watch(tensor: torch.Tensor) -> bool:
    """A view needs a gradient as soon as its base does, which changes none of its own words."""
    return tensor.is_leaf and not tensor._is_view() and tensor.dim() <= MAX_RANK


def _find_layout() -> Offsets:
    tensor = torch.empty(4096, dtype=torch.float32, device="cpu").as_strided((7, 11), (131, 3), 17)
    impl, storage = tensor._cdata, tensor.untyped_storage()
    # A TensorImpl takes 22 or 23 words, and malloc rounds either up to 23.
    words = block(impl, 23 * WORD)
    storage_at, sizes, strides, offset, keys = (
        WORD * words.index(known) for known in (storage._cdata, 7, 131, 17, torch._C._dispatch_keys(tensor).raw_repr())
    )
    plain = tensor.detach()
    (autograd,) = (at for at in changed(plain._cdata, sizes, plain.requires_grad_) if at > storage_at)
    meta = read(plain._cdata + autograd)
    flag = _first_change(meta, plain)
    history, *_ = changed(meta, flag, lambda: _give_history(plain))
    return Offsets(
        impl=WORD * block(id(tensor), torch._C.TensorBase.__basicsize__).index(impl),
        impl_fields=(storage_at, autograd, sizes - WORD, offset, offset + 2 * WORD, keys),
        sizes=sizes,
        strides=strides,
        autograd=autograd,
        requires_grad=(flag, history),
        data=WORD * block(storage._cdata, 6 * WORD).index(storage.data_ptr()),
    )


def _give_history(tensor: torch.Tensor) -> None:
    with torch.enable_grad():
        tensor.add_(torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True))


def _first_change(meta: int, tensor: torch.Tensor) -> int:
    """The word of an AutogradMeta that `requires_grad_` flips. It stops there, so it reads nothing past the end."""
    for offset in range(0, 32 * WORD, WORD):
        tensor.requires_grad_(True)
        if changed(meta + offset, WORD, lambda: tensor.requires_grad_(False)):
            return offset
    raise ValueError("requires_grad was not found")


def _experiments() -> Iterable[Experiment]:
    def matrix() -> torch.Tensor:
        return torch.zeros(20, dtype=torch.float32, device="cpu")[:16].view(4, 4).detach()

    def rebind(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], None]:
        return lambda tensor: setattr(tensor, "data", change(tensor))

    yield matrix(), rebind(lambda tensor: tensor.clone())
    yield matrix(), rebind(lambda tensor: tensor.t())
    yield matrix()[:2, :2].detach(), rebind(lambda tensor: tensor.as_strided((2, 2), (4, 2)))  # strides alone
    yield matrix(), rebind(lambda tensor: tensor[:2])
    yield matrix(), rebind(lambda tensor: tensor.as_strided((4, 4), (4, 1), 1))
    yield matrix(), rebind(lambda tensor: tensor.view(torch.int32))
    yield matrix(), lambda tensor: tensor.unsqueeze_(2)
    yield matrix(), lambda tensor: tensor.untyped_storage().resize_(4096)
    yield matrix(), torch._lazy_clone
    yield matrix(), lambda tensor: tensor.requires_grad_()
    yield matrix().requires_grad_(), lambda tensor: tensor.requires_grad_(False)
    yield matrix().requires_grad_().requires_grad_(False), _give_history
    yield matrix(), lambda tensor: torch._C._set_neg(tensor, True)


@functools.cache
def layout() -> Offsets | None:
    if address_space.has_plain_objects():
        with contextlib.suppress(ValueError, AttributeError), torch.inference_mode(False):
            if address_space.reveals((found := _find_layout()).tensor_words, _experiments()):
                return found
    address_space.warn_of_layout(f"this build of torch {torch.__version__} keeps tensors")
    return None
