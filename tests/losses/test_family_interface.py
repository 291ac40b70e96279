"""MONAI's four losses as drop-ins: their state, warnings and errors, and the tools that wrap them."""

import copy
import inspect
import pickle
import re
import warnings

import monai.losses
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from torch.fx.experimental.proxy_tensor import make_fx

import fastcore.losses
from fastcore import backend as backends
from fastcore._compat import releases
from fastcore._ops.dice import dice_loss
from fastcore._ops.dice import spec as op
from fastcore.losses import DiceBceMultilabelLoss, DiceCELoss, DiceLoss
from tests.losses.contract import LAYOUTS, OLD_MONAI, sample, with_gradient
from tests.support import using_threads

NAMES = ["DiceLoss", "DiceCELoss", "DiceFocalLoss", "TverskyLoss"]
ON_CPU = ["cpp", "reference"] if backends.instruction_set() else ["reference"]
CLASSES = {"softmax": True, "to_onehot_y": True}


def both(name, **options):
    return getattr(fastcore.losses, name)(**options), getattr(monai.losses, name)(**options)


@pytest.mark.parametrize("name", NAMES)
def test_signature_and_state(name):
    ours, theirs = both(name, **CLASSES, **({} if name == "TverskyLoss" else {"weight": torch.tensor([1.0, 2, 3])}))
    *shared, extra = inspect.signature(type(ours)).parameters.values()
    assert shared == list(inspect.signature(type(theirs)).parameters.values())
    assert (extra.name, extra.kind) == ("sync_batch", extra.KEYWORD_ONLY)
    assert list(inspect.signature(ours.forward).parameters) == ["input", "target"]
    state = {key: value.flip(0) for key, value in theirs.state_dict().items()}
    ours.load_state_dict(state), theirs.load_state_dict(ours.state_dict())
    pred, label = sample((2, 3, 9), "indices")
    for criterion in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        torch.testing.assert_close(criterion(pred, label), theirs(pred, label))


@pytest.mark.parametrize("name", NAMES)
def test_single_channel_warnings(name):
    seen = []
    for criterion in both(name, **CLASSES, include_background=False):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loss = criterion(torch.full((2, 1, 4), 0.3), torch.ones(2, 1, 4))
        seen.append(({str(warning.message) for warning in caught}, pytest.approx(loss.item())))
    assert len(seen[0][0]) == 3
    assert seen[0][0] == seen[1][0]
    assert seen[0][1].expected == seen[1][1]


BAD = [
    ({}, (2, 3, 4), (2, 1, 4)),
    ({}, (2, 3, 4), (2, 2, 4)),
    ({}, (2, 3, 4), (2, 3, 5)),
    ({}, (2, 3, 4), (1, 3, 4)),
    ({}, (2, 3, 4), (2, 3, 4, 1)),
    ({"to_onehot_y": True}, (2, 3, 4), (2, 3, 4)),
    ({"to_onehot_y": True}, (2, 3, 4), (2, 4)),
    ({"to_onehot_y": True}, (2, 3, 4), (2, 1, 5)),
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("options", "shape", "target"), BAD, ids=str)
def test_mismatched_shapes_raise_as_in_monai_and_name_both(name, options, shape, target):
    ours, theirs = both(name, **options)
    with pytest.raises((AssertionError, ValueError)) as expected:
        theirs(torch.zeros(shape), torch.zeros(target))
    with pytest.raises(expected.type) as raised:
        ours(torch.zeros(shape), torch.zeros(target))
    assert all(str(named)[1:-1] in str(raised.value) for named in (shape, target))


@pytest.mark.parametrize(
    ("name", "options", "classes"),
    [
        ("DiceLoss", {"weight": [1, 2]}, 3),
        ("DiceLoss", {"weight": [1, 2, 3], "include_background": False}, 3),
        ("DiceLoss", {"weight": [1, -2, 3]}, 3),
        ("DiceCELoss", {"weight": torch.ones(2)}, 3),
        ("DiceCELoss", {"weight": torch.ones(2), "include_background": False}, 3),
        ("DiceCELoss", {"weight": torch.tensor(2.0)}, 3),
        ("DiceCELoss", {"weight": torch.ones(3), "include_background": False}, 2),
        ("DiceFocalLoss", {"weight": [1.0]}, 1),
        ("DiceFocalLoss", {"weight": -1.0}, 1),
        ("DiceFocalLoss", {"alpha": [0.5, 0.5]}, 3),
    ],
    ids=str,
)
def test_bad_weights_raise_as_in_monai(name, options, classes):
    if classes == 1 and OLD_MONAI:
        pytest.skip("this MONAI ignores the weight of a lone class in the focal term")
    if "alpha" in options and not releases.SINCE_1_6_0:
        pytest.skip("this MONAI takes only one alpha")
    ours, theirs = both(name, **options)
    with pytest.raises((ValueError, RuntimeError)) as expected:
        theirs(*sample((2, classes, 4), "masks"))
    with pytest.raises(expected.type, match=r"weight|alpha"):
        ours(*sample((2, classes, 4), "masks"))


@pytest.mark.parametrize("name", ["DiceLoss", "DiceCELoss", "DiceFocalLoss"])
@pytest.mark.parametrize("include_background", [True, False])
def test_the_error_for_a_weight_gives_the_users_length_and_one_that_works(name, include_background):
    def call(length):
        criterion = both(name, weight=torch.ones(length), include_background=include_background)[0]
        return criterion(*sample((2, 4, 5), "masks"))

    with pytest.raises(ValueError, match="weight") as caught:
        call(7)
    given, advised = map(int, re.findall(r"\d+", str(caught.value))[:2])
    assert given == 7
    assert call(advised).isfinite()


@pytest.mark.parametrize("name", NAMES)
def test_mismatched_devices_name_both(name):
    with pytest.raises(ValueError, match="target is on meta but input is on cpu"):
        both(name)[0](torch.ones(1, 2, 3), torch.ones(1, 2, 3, device="meta"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stray", [3, -1, 2**40, torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_class_index_out_of_range(backend, name, stray):
    pred, label = sample((2, 3, 70), "indices", backend.device)
    label = label.long() if isinstance(stray, int) else label
    label[1, 0, 69] = stray
    criterion = both(name, **CLASSES, include_background=False)[0]
    if backend.name == "cuda" and not backend.is_interpreted:
        pytest.skip("an assertion on the device would end the use of the GPU in this process")
    message = "that is out of bounds" if backend.name == "cuda" else r"\S+ in the target is out of bounds for 3 classes"
    with pytest.raises(RuntimeError, match=f"class index {message}"):
        criterion(pred, label)


def test_the_gpu_kernels_stop_at_a_negative_weight_but_not_at_a_nan_logit(backend):
    if not backend.is_interpreted:
        pytest.skip("this needs the interpreter, in which an assertion raises")
    pred, label = sample((2, 3, 70), "indices", backend.device)
    spec = op.DiceSpec(op.SOFTMAX, indices=True)
    with pytest.raises(RuntimeError, match="negative weight"):
        dice_loss(pred, label, op.Weights(torch.tensor([1.0, -1, 1], device=backend.device)), spec)
    pred[0, 0, 0] = torch.nan  # an overflow, whose step a GradScaler must be able to skip
    with np.errstate(invalid="ignore"):
        assert dice_loss(pred, label, op.Weights(), spec)[0].isnan()


@pytest.mark.parametrize("name", ON_CPU)
@pytest.mark.parametrize("make", [DiceBceMultilabelLoss, lambda: DiceCELoss(softmax=True)])
def test_a_0_255_mask_warns_once(name, make):
    pred, label = sample((2, 3, 70), "masks")
    criterion = make()
    with backends.use(name), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        criterion(pred, 1.2 * label)
        assert not caught
        criterion(pred, 255 * label.byte()), criterion(pred, 255 * label)
    assert ["values up to 255" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0), (5, 3)], ids=str)
@pytest.mark.parametrize("batch", [False, True])
def test_empty_and_flat_input(name, shape, batch):
    pred, label = sample(shape, "indices")
    ours, theirs = (with_gradient(criterion, pred, label) for criterion in both(name, **CLASSES, batch=batch))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_replaced_parts_are_honoured():
    class Doubled(DiceCELoss):
        def ce(self, input, target):
            return 2 * super().ce(input, target)

    pred, label = sample((2, 3, 9), "indices")
    ours, theirs = both("DiceCELoss", **CLASSES, lambda_ce=2.0)
    torch.testing.assert_close(Doubled(**CLASSES)(pred, label), theirs(pred, label))
    for criterion in (ours, theirs):
        criterion.cross_entropy = torch.nn.CrossEntropyLoss(ignore_index=0)
    torch.testing.assert_close(ours(pred, label), theirs(pred, label))
    with backends.use("cpp"), pytest.raises(backends.BackendError, match="parts were replaced"):
        ours(pred, label)


def test_learned_factors_get_a_gradient():
    pred, label = sample((2, 3, 9), "indices")
    factor = torch.tensor(0.7, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(c(pred, label), factor) for c in both("DiceCELoss", **CLASSES, lambda_ce=factor)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["DiceLoss", "DiceFocalLoss"])
def test_learned_weights_get_a_gradient(name):
    pred, label = sample((2, 3, 9), "indices")
    weight = torch.ones(3, requires_grad=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(c(pred, label), weight) for c in both(name, **CLASSES, weight=weight))
    )


def test_a_replaced_method_and_a_hook_on_the_dice_term_are_honoured():
    pred, label = sample((2, 3, 9), "indices")
    replaced, hooked, seen = DiceCELoss(**CLASSES), DiceCELoss(**CLASSES), []
    replaced.ce = lambda input, target: 0
    hooked.dice.register_forward_hook(lambda module, inputs, output: seen.append(output))
    hooked(pred, label)
    assert seen == [replaced(pred, label)]


def test_numpy_options_and_labels_from_inference_mode(backend):
    with torch.inference_mode():
        label = sample((2, 3, 9), "indices", backend.device)[1]
    pred = torch.randn(2, 3, 9, device=backend.device)
    for name, option in (("DiceCELoss", "lambda_ce"), ("TverskyLoss", "alpha")):
        ours, theirs = both(name, **CLASSES, **{option: np.float32(0.25)})
        torch.testing.assert_close(with_gradient(ours, pred, label), with_gradient(theirs, pred, label.clone()))


def test_a_vectorised_jacobian():
    pred, label = sample((2, 3, 9), "indices")
    jacobian, pair = torch.autograd.functional.jacobian, both("DiceLoss", **CLASSES, reduction="none")
    torch.testing.assert_close(*(jacobian(lambda x, c=c: c(x, label), pred, vectorize=True) for c in pair))


@pytest.mark.parametrize("name", [*NAMES, "DiceBceMultilabelLoss"])
def test_new_shapes_do_not_recompile(name):
    torch.compiler.reset()
    criterion = DiceBceMultilabelLoss(batch=False) if "Bce" in name else both(name, softmax=True)[0]
    compiled = torch.compile(criterion, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (4, 7, 11):
            pred, label = sample((size, 3, size + 1, size + 2), "masks")
            torch.testing.assert_close(with_gradient(compiled, pred, label), with_gradient(criterion, pred, label))


def test_deep_supervision_with_meta_tensors(backend):
    pred, label = sample((2, 3, 8, 8), "indices", backend.device)

    def deep(criterion):
        wrapped = monai.losses.DeepSupervisionLoss(criterion)
        return with_gradient(lambda x, t: wrapped([x, x[..., ::2, ::2]], t), MetaTensor(pred), MetaTensor(label))

    torch.testing.assert_close(*map(deep, both("DiceCELoss", **CLASSES)))
    assert backend.ran() == ["forward"] * 2 + ["backward"] * 2


def test_autocast_and_grad_scaler(backend):
    image, label = sample((2, 3, 12, 12), "indices", backend.device)
    model, gradients = torch.nn.Conv2d(3, 3, 1).to(backend.device), []
    for criterion in both("DiceCELoss", **CLASSES):
        scaler, optimizer = torch.amp.GradScaler(backend.device, 1024.0), torch.optim.SGD(model.parameters())
        optimizer.zero_grad()
        with torch.autocast(backend.device, torch.float16):
            logits = model(image)
            loss = criterion(logits.float() if gradients else logits, label)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        gradients.append((loss, model.weight.grad))
    assert backend.ran() == ["forward", "backward"]
    torch.testing.assert_close(*gradients, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_compiles_without_a_graph_break(backend, name):
    torch.compiler.reset()
    weight = {} if name == "TverskyLoss" else {"weight": torch.tensor([1.0, 2, 3])}
    criterion = both(name, **CLASSES, **weight)[0]
    compiled = torch.compile(lambda x, t: criterion(2 * x, t), fullgraph=True, backend="aot_eager")
    for shape in ((2, 3, 5, 6), (4, 3, 7, 9)):
        pred, label = sample(shape, "indices", backend.device)
        actual = with_gradient(compiled, pred, label)
        assert backend.ran() == ["forward", "backward"]
        torch.testing.assert_close(actual, with_gradient(lambda x, t: criterion(2 * x, t), pred, label))
        backend.ran()


@pytest.mark.slow
def test_compiles_with_inductor(calls):
    torch.compiler.reset()
    criterion = DiceCELoss(**CLASSES)
    pred, label = sample((2, 3, 5, 6), "indices")
    compiled = torch.compile(lambda x, t: criterion(2 * x, t), fullgraph=True)
    for x in (pred, LAYOUTS["channels last"](pred)):
        torch.testing.assert_close(
            with_gradient(compiled, x, label), with_gradient(lambda x, t: criterion(2 * x, t), x, label)
        )
    assert calls == [("cpp", "forward"), ("cpp", "backward")] * 4


def test_a_trace_records_the_loss():
    criterion = DiceLoss(**CLASSES)

    def step(x, t):
        return torch.autograd.grad(criterion(x, t), x)

    first, second = ((x.requires_grad_(), t) for x, t in (sample((2, 3, 9), "indices") for _ in range(2)))
    torch.testing.assert_close(make_fx(step)(*first)(*second), step(*second))


@pytest.mark.parametrize("layout", ["contiguous", "channels last", "transposed"])
@pytest.mark.parametrize("reduce", [True, False])
def test_opcheck(layout, reduce):
    pred, label = (LAYOUTS[layout](t) for t in sample((2, 3, 4, 5), "indices"))
    spec = op.DiceSpec(op.SOFTMAX, indices=True, reduce=reduce, term=op.CATEGORICAL, term_scale=0.1)
    forward = (pred.clone().requires_grad_(), label, torch.rand(3), torch.rand(3), None, ON_CPU[0], *spec)
    backward = (
        pred.flatten(2),
        label.flatten(2),
        None,
        torch.rand(2, 3, 3),
        torch.rand(() if reduce else (2, 3)),
        ON_CPU[0],
        *spec,
    )
    for name, arguments in ("forward", forward), ("forward_copying", forward), ("backward", backward):
        assert set(torch.library.opcheck(getattr(torch.ops.fastcore, f"_dice_{name}").default, arguments).values()) == {
            "SUCCESS"
        }


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
@pytest.mark.parametrize("name", ON_CPU)
def test_no_one_hot_or_softmax_tensor_is_built(name, layout):
    pred, label = (LAYOUTS[layout](t) for t in sample((2, 5, 512, 512), "indices"))
    with backends.use(name), torch.profiler.profile(profile_memory=True) as profile:
        DiceCELoss(**CLASSES)(pred.requires_grad_(), label).backward()
    sizes = [e.nbytes() for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    assert [size for size in sizes if size > pred.nbytes / 8] == [pred.nbytes]


def test_the_same_bits_on_any_number_of_threads(calls):
    pred, label = sample((2, 6, 50, 50, 21), "indices")
    results = []
    for count in (1, 2, 5):
        with using_threads(count):
            results.append(with_gradient(DiceCELoss(**CLASSES), pred, label))
    assert {name for name, _ in calls} == {"cpp"}
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_three_launches(backend, monkeypatch):
    if backend.name != "cuda":
        pytest.skip("only the cuda backend launches kernels")
    from fastcore.kernels import _dice as kernels

    launches, kernel = [], type(kernels.dice_finalize_kernel)
    monkeypatch.setattr("fastcore._compat.triton_launch.can_launch_directly", lambda: False)  # or `run` is passed by
    run = kernel.run
    monkeypatch.setattr(kernel, "run", lambda self, *a, **k: launches.append(self.fn.__name__) or run(self, *a, **k))
    with_gradient(DiceCELoss(**CLASSES, weight=torch.rand(3)), *sample((2, 3, 9), "indices", backend.device))
    assert launches == ["dice_sums_kernel", "dice_finalize_kernel", "dice_backward_kernel"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_it_never_syncs_and_replays_in_a_graph():
    criterion = DiceCELoss(**CLASSES, weight=torch.rand(3))
    pred, label = sample((2, 3, 40, 40), "indices", "cuda")

    def step():
        x = pred.detach().requires_grad_()
        loss = criterion(x, label)
        return loss.detach(), *torch.autograd.grad(loss, x)

    with backends.use("cuda"):
        step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step()
        pred.normal_()
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)
