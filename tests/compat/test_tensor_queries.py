"""The extension reads tensors through libtorch's C interface, if a Python tensor is laid out as it expects."""

import sys

import pytest
import torch

from fastcore.optim import SGD

extension = pytest.importorskip("fastcore._C")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems use the tensor's methods")
def test_this_torch_has_the_layout_and_the_functions():
    assert extension.has_tensor_queries()


def test_the_size_and_the_offset_are_exact():
    memory = torch.ones(10)
    param = memory[3:8].requires_grad_()
    param.grad = torch.ones(5)
    memory.untyped_storage().resize_(8 * 4)
    SGD([param], lr=0.5).step()
    assert param.tolist() == [0.5] * 5
    memory.untyped_storage().resize_(8 * 4 - 1)
    with pytest.raises(ValueError, match="freed, shrunk or never allocated"):
        SGD([param], lr=0.5).step()
