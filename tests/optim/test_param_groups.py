import pytest
import torch
from torch import nn

from fastcore.optim import SGD, param_group_fc, param_group_multitask, param_group_no_wd

WRAPPERS = [lambda model: model, nn.DataParallel, lambda model: nn.DataParallel(torch.compile(model, backend="eager"))]


def names(model, groups):
    """Also checks that an optimizer takes the groups, and that they hold each parameter once."""
    known = {param: name for name, param in model.named_parameters()}
    held = [[known[p] for p in group["params"]] for group in SGD(groups, weight_decay=0.1).param_groups]
    assert sorted(name for group in held for name in group) == sorted(known.values())
    return held


class LayerNorm2d(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))


def test_no_wd_finds_every_kind_of_layer():
    biased = [nn.Conv1d(1, 1, 1), nn.Conv2d(1, 1, 1), nn.Conv3d(1, 1, 1), nn.ConvTranspose3d(1, 1, 1), nn.Linear(1, 1)]
    norms = [nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.InstanceNorm1d(2, affine=True), nn.GroupNorm(1, 2)]
    norms += [nn.LayerNorm(2), nn.RMSNorm(2), nn.PReLU(), LayerNorm2d()]
    model = nn.Sequential(*biased, nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1, bias=False), nn.Embedding(2, 2), *norms)
    groups, counts = param_group_no_wd(model)
    assert names(model, groups)[0] == [f"{index}.weight" for index in range(8)]
    assert [group["weight_decay"] for group in groups] == [0.1, 0.0]
    assert (counts["Conv2d.bias"], counts["PReLU.weight"], sum(counts.values())) == (2, 1, len(groups[1]["params"]))


def test_no_wd_holds_root_and_tied_parameters_once():
    model = nn.Linear(2, 2)
    model.head = nn.Linear(2, 2)
    model.head.weight, model.head.bias, model.token = model.weight, model.bias, nn.Parameter(torch.ones(1))
    groups, counts = param_group_no_wd(model)
    assert (names(model, groups), counts) == ([["weight", "token"], ["bias"]], {"Linear.bias": 1})


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_fc(wrap):
    model = nn.ModuleDict({"body": nn.Linear(2, 2, bias=False), "logits": nn.Linear(2, 2)})
    assert names(model, param_group_fc(wrap(model))) == [["logits.weight"], ["body.weight", "logits.bias"]]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_multitask(wrap):
    model = nn.ModuleDict({f"{part}_module": nn.Linear(2, 2, bias=False) for part in ("decoder", "neck", "backbone")})
    parts = [["backbone_module.weight"], ["neck_module.weight"], ["decoder_module.weight"]]
    assert names(model, param_group_multitask(wrap(model))) == parts
    model["head"] = nn.Linear(2, 2)
    model["head"].weight = model["neck_module"].weight
    assert names(model, param_group_multitask(wrap(model))) == [*parts, ["head.bias"]]


def test_a_missing_layer_is_named():
    with pytest.raises(AttributeError, match="no layer named 'logits'; its layers are: fc"):
        param_group_fc(nn.DataParallel(nn.ModuleDict({"fc": nn.Linear(1, 1)})))
