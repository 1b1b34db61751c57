"""Which storages a captured call may resize. A replay resizes none, and a capture must not lose anyone's bytes."""

from torch import Tensor, UntypedStorage

from graphtrack.replay.obstacle import Obstacle
from graphtrack.tracking.recorder import serial

_REMEDY = "Resize it outside the function, or have it empty before and after each call."


class Resizes:
    """A storage from outside that is empty before and after the call, as a gathered weight is, is only borrowed."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._paths = {serial(tensor.untyped_storage()): path for path, tensor in reversed(tensors.items())}
        self._borrowed: dict[int, UntypedStorage] = {}

    def borrow(self, storage: UntypedStorage) -> None:
        """Raises `Obstacle` if the storage has bytes from before the call."""
        if serial(storage) not in self._borrowed and storage.nbytes():
            raise self._obstacle(storage)
        self._borrowed[serial(storage)] = storage

    def undo(self) -> Obstacle | None:
        """Empty the borrowed storages. It is an obstacle if the call has not done so itself."""
        full = [storage for storage in self._borrowed.values() if storage.nbytes()]
        self._borrowed.clear()
        for storage in full:
            storage.resize_(0)
        return self._obstacle(full[0]) if full else None

    def _obstacle(self, storage: UntypedStorage) -> Obstacle:
        path = self._paths.get(serial(storage))
        return Obstacle(f"it resizes the storage of {f'`{path}`' if path else 'a tensor from outside'}", _REMEDY)
