import torch

from fastcore._compat.zero_tensors import is_zero_tensor


def test_a_zero_gradient_has_no_memory_until_it_is_cloned():
    x, gradients = torch.ones(3, requires_grad=True), []
    y = x * 2
    y.register_hook(gradients.append)
    y.sgn().sum().backward()
    (zeros,) = gradients
    assert is_zero_tensor(zeros)
    assert zeros.data_ptr() == 0
    assert not is_zero_tensor(zeros.clone())
    assert zeros.clone().data_ptr() != 0
    assert not is_zero_tensor(torch.zeros(3))
