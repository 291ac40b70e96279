"""What `fastcore.patch` assumes of the private parts of Python, torch, MONAI and Lightning."""

import multiprocessing.spawn

import torch

from fastcore._compat import module_calls, torch_patch_points
from fastcore._compat.storage import write_counts


def test_a_spawned_child_ignores_unknown_preparation_data():
    assert multiprocessing.spawn.prepare({"fastcore": ()}) is None


def test_the_backward_pass_and_replicas_can_be_told():
    seen, weight = [], torch.ones((), requires_grad=True)
    weight.register_hook(lambda _: seen.append(torch_patch_points.is_in_backward()))
    weight.backward()
    assert (seen, torch_patch_points.is_in_backward()) == ([True], False)
    module = torch.nn.ReLU()
    assert [module_calls.is_replica(m) for m in (module, module._replicate_for_data_parallel())] == [False, True]


def test_writes_are_counted():
    tensor = torch.zeros(2)
    assert (write_counts([tensor, "text"]), write_counts([tensor.add_(1)])) == ([0], [1])


def test_cross_entropys_kernel():
    scores, labels, weight = torch.randn(5, 3), torch.tensor([0, 1, 2, 1, 0]), torch.rand(3)
    kernel, mean = torch_patch_points.cross_entropy_kernel()
    expected = torch.nn.functional.cross_entropy(scores, labels, weight, ignore_index=1, label_smoothing=0.1)
    assert torch.equal(kernel(scores, labels, weight, mean, 1, 0.1), expected)
