import pytest
import torch

from graphtrack.compat.address_check import AddressCheck


def test_addresses_are_compared_and_anything_but_a_tensor_raises():
    a, b = torch.ones(1), torch.ones(1)
    check = AddressCheck([a.data_ptr(), b.data_ptr()])
    for _ in range(4):
        assert (check((a, b)), check((a, a))) == (True, False)
        for other in (None, [b], b.untyped_storage()):
            with pytest.raises(TypeError):
                check((a, other))


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: setattr(tensor, "data", tensor.clone()),
        lambda tensor: setattr(tensor, "data", tensor[1:]),
        lambda tensor: setattr(tensor, "data", tensor.view(torch.int16).as_strided((2,), (1,), 4)),
        lambda tensor: setattr(tensor, "data", tensor[:2]),
        lambda tensor: tensor.untyped_storage().resize_(1 << 20),
        lambda tensor: tensor.set_(torch.zeros_like(tensor)),
        lambda tensor: torch.utils.swap_tensors(tensor, tensor.clone()),
        lambda tensor: tensor.add_(1),
    ],
)
def test_the_same_objects_are_judged_as_data_ptr_does(change, device):
    tensor = torch.zeros(16, device=device)[4:].detach()
    check = AddressCheck([address := tensor.data_ptr()])
    assert all(check((tensor,)) for _ in range(4))
    change(tensor)
    assert check((tensor,)) == (tensor.data_ptr() == address)
