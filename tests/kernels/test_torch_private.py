"""These fail if an upgrade of torch changes a private API that Ritorno uses."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from ritorno.kernels.torch_private import (
    is_in_backward_pass,
    is_under_dispatch_mode,
    is_under_functorch,
    was_changed_in_place,
)


def test_a_transform_of_torch_func_is_noticed():
    assert torch.vmap(lambda x: x * is_under_functorch())(torch.ones(2)).all()
    assert not is_under_functorch()


def test_a_dispatch_mode_is_noticed():
    with FlopCounterMode(display=False):
        assert is_under_dispatch_mode()
    assert not is_under_dispatch_mode()


def test_the_backward_pass_is_noticed():
    x, seen = torch.ones((), requires_grad=True), [is_in_backward_pass()]
    x.register_hook(lambda _: seen.append(is_in_backward_pass()))
    x.backward()
    assert seen == [False, True]


def test_a_write_to_a_view_is_noticed():
    x = torch.nn.functional.linear(torch.ones(2, 3, 4), torch.ones(5, 4), torch.ones(5))
    assert not was_changed_in_place(x)
    x[0] = 0
    assert was_changed_in_place(x)
