"""What becomes of a call's `storage.resize_`. A replay resizes nothing, and a capture must lose nobody's bytes."""

import contextlib
from collections.abc import Callable

from torch import UntypedStorage

from graphtrack.compat.patches import ThreadPatch
from graphtrack.observe.recorder import Recorder, serial
from graphtrack.replay.obstacle import Obstacle

_REMEDY = "Resize it outside the function, or have it empty before and after each call."


class Resizes:
    """A storage from outside that is empty before and after the call, as a gathered weight is, is only borrowed."""

    def __init__(self, recorder: Recorder, name_of: Callable[[UntypedStorage], str]) -> None:
        self.borrowed: dict[int, UntypedStorage] = {}
        self._recorder, self._name_of = recorder, name_of

    def skips(self, storage: UntypedStorage, nbytes: int) -> bool:
        self._recorder.storage(storage)  # so that it gets a guard, even if no op uses it
        return keeps_size(storage, nbytes)

    def note(self, storage: UntypedStorage) -> None:
        """Raises `Obstacle` if the storage has bytes from before the call."""
        if not self._recorder.is_born(storage):
            if serial(storage) not in self.borrowed and storage.nbytes():
                raise self._obstacle(storage)
            self.borrowed[serial(storage)] = storage

    def undo(self) -> Obstacle | None:
        """Empty the borrowed storages. It is an obstacle if the call has not done so itself."""
        full = [storage for storage in self.borrowed.values() if storage.nbytes()]
        for storage in full:
            storage.resize_(0)
        return self._obstacle(full[0]) if full else None

    def _obstacle(self, storage: UntypedStorage) -> Obstacle:
        return Obstacle(f"it resizes the storage of {self._name_of(storage)}", _REMEDY)


_RESIZE = ThreadPatch("torch.storage", "UntypedStorage", "resize_")


def skipping(rule: Callable[[UntypedStorage, int], bool]) -> contextlib.AbstractContextManager[None]:
    """On this thread, `storage.resize_(nbytes)` does nothing where `rule(storage, nbytes)` holds."""
    return _RESIZE.around(lambda resize, storage, nbytes: storage if rule(storage, nbytes) else resize(storage, nbytes))


def keeps_size(storage: UntypedStorage, nbytes: int) -> bool:
    """Such a resize is worth skipping: torch would move the bytes to new memory all the same."""
    return type(nbytes) is int and nbytes == storage.nbytes()
