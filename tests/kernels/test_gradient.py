import pytest
import torch

from ritorno.kernels.gradient import scale_and_shift_gradient


@pytest.mark.parametrize(("scale", "shift"), [(0.9, -0.02), (torch.rand(4, 1), torch.rand(4, 1))])
def test_it_equals_the_formula(scale, shift):
    x, gradient = torch.randn(3, 4, 2, requires_grad=True), torch.randn(3, 4, 2)
    result = scale_and_shift_gradient(x, scale, shift, 1)
    result.backward(gradient)
    assert torch.equal(result, x)
    torch.testing.assert_close(x.grad, scale * gradient + shift * gradient.abs().sum(1, keepdim=True))
