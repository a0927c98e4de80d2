import pytest
import torch

from ritorno.kernels.lstm import Weights, lstm, stepwise_lstm


@pytest.mark.parametrize("lengths", [None, [2, 5, 3], [4, 0, 1], [0, 0, 0]])
@pytest.mark.parametrize("with_bias", [True, False])
def test_the_fused_kernel_equals_the_loop(lengths, with_bias):
    shapes = [(5, 3, 2), (3, 4), (3, 4), (16, 2), (16, 4), (16,)][: 5 + with_bias]
    x, h, c, forward, recurrent, *bias = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    real = (torch.arange(5)[:, None] < torch.tensor(lengths or [5, 5, 5]))[..., None]
    results = []
    for function in lstm, stepwise_lstm:
        weights = Weights(forward, recurrent, bias[0] if with_bias else None)
        outputs, last_h, last_c = function(x, lengths and torch.tensor(lengths), h, c, weights)
        values = [outputs * real, last_h, last_c]
        results.append([*values, *torch.autograd.grad(sum(value.square().sum() for value in values), leaves)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
