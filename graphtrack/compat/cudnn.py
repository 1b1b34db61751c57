"""The random state of cuDNN's RNN dropout, which is not the generator's and which torch does not expose.

Torch keeps one buffer for each device. The first RNN with dropout after a seeding makes a new one, on the host.
"""

import functools
from typing import Any

import torch

from graphtrack.compat import dispatcher, modes
from graphtrack.compat.schemas import aten

RNN = "aten._cudnn_rnn.default"
_DROPOUT, _TRAIN, _STATE = 11, 12, 15


def drops_out(rnn_args: tuple[Any, ...]) -> bool:
    return bool(rnn_args[_TRAIN] and rnn_args[_DROPOUT])


def dropout_state(device: torch.device) -> int | None:
    """The buffer's address, or None if the generator has been seeded since it was made. It launches nothing."""
    (one, weights), probe = _operands(device), _Probe()
    try:
        with probe, modes.unrecorded():
            torch.rnn_tanh(one, one, weights, False, 1, 0.5, True, False, False)
    except _Seeded:
        # Asking has used up the generator's note that it was seeded. Setting its state writes that again.
        generator = torch.cuda.default_generators[device.index]
        generator.set_state(generator.get_state())
    return probe.address


@functools.cache
def _operands(device: torch.device) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """An input, and weights that are laid out as cuDNN wants them. Making them draws no random number."""
    with modes.unrecorded():
        rnn = torch.nn.RNN(1, 1, bias=False, dtype=torch.float32, device="meta").to_empty(device=device)
        return torch.empty(1, 1, 1, dtype=torch.float32, device=device), [w.detach() for w in rnn.parameters()]


class _Seeded(Exception):
    pass


class _Probe(dispatcher.Mode):
    address: int | None = None

    @dispatcher.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if op is aten.random_.default:
            raise _Seeded
        if op is aten._cudnn_rnn.default:
            self.address = args[_STATE].data_ptr()
            return tuple(args[0].new_empty(0) for _ in range(5))
        return op(*args, **(kwargs or {}))
