import copy
import inspect
import pickle

import monai.losses as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor, list_data_collate
from torch.utils.checkpoint import checkpoint

import fastcore.losses
from fastcore import backend, patch
from fastcore._targets.monai import losses as targets
from tests.patch.comparing import assert_same, patched, same_as_stock, seeded

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:single channel")
OPTIONS = {"softmax": True, "to_onehot_y": True}


def pair(dtype=torch.float32):
    return torch.randn(2, 3, 8, 8, dtype=dtype, requires_grad=True), torch.randint(3, (2, 1, 8, 8)).to(dtype)


def step(build, dtype=torch.float32, wrap=lambda tensor: tensor):
    def program():
        logits, labels = pair(dtype)
        loss = build()(wrap(logits), wrap(labels))
        loss.sum().backward()
        return loss, logits.grad

    return program


class Doubled(L.DiceCELoss):
    def forward(self, input, target):
        return 2 * super().forward(input, target)


class OwnEntropy(L.DiceCELoss):
    def ce(self, input, target):
        return input.square().mean()


class Scheduled(L.DiceCELoss):
    lambda_ce = property(lambda self: 0.25, lambda self, value: None)


@given(
    kind=st.sampled_from([L.DiceLoss, L.DiceCELoss, L.DiceFocalLoss, L.TverskyLoss]),
    options=st.fixed_dictionaries(
        {"include_background": st.booleans(), "batch": st.booleans(), "reduction": st.sampled_from(["mean", "sum"])}
    ),
    is_meta=st.booleans(),
)
def test_a_loss_gives_monais_value_gradient_and_type(calls, kind, options, is_meta):
    calls.clear()
    wrap = (lambda batch: list_data_collate([MetaTensor(x) for x in batch])) if is_meta else lambda batch: batch
    report = same_as_stock(step(lambda: kind(**OPTIONS, **options), wrap=wrap))
    assert report.replaced == {kind.__name__: 1} | ({"list_data_collate": 2} if is_meta else {})
    assert {name for name, _ in calls} == {"cpp"}


@pytest.mark.parametrize(
    ("build", "replaced"),
    [
        (lambda: Doubled(**OPTIONS), {"Doubled": 1}),
        (lambda: L.MaskedLoss(L.DiceLoss, **OPTIONS), {"DiceLoss": 1}),
        (lambda: L.DeepSupervisionLoss(L.DiceCELoss(**OPTIONS)), {"DiceCELoss": 1}),
        (lambda: L.GeneralizedDiceFocalLoss(**OPTIONS), {"FocalLoss": 1}),
        (lambda: fastcore.losses.DiceLoss(**OPTIONS), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:No mask value")
def test_subclasses_and_wrappers(build, replaced):
    assert same_as_stock(step(build)).replaced == replaced


@pytest.mark.parametrize(
    ("program", "name", "reason"),
    [
        (step(lambda: OwnEntropy(**OPTIONS)), "OwnEntropy", "the subclass overrides ce"),
        (step(lambda: Scheduled(**OPTIONS)), "Scheduled", "the subclass overrides lambda_ce"),
        (step(lambda: L.TverskyLoss(**OPTIONS, alpha=torch.tensor(0.3))), "TverskyLoss", "options given as tensors"),
        (step(lambda: L.DiceLoss(**OPTIONS), torch.bfloat16), "DiceLoss", "torch.bfloat16 input outside autocast"),
        (step(lambda: L.DiceLoss(**OPTIONS), torch.float64), "DiceLoss", "torch.float64 logits"),
    ],
)
def test_what_is_unsupported_runs_monais_code(program, name, reason):
    report = same_as_stock(program)
    assert report.fallbacks == {name: [reason]}
    assert name not in report.replaced


def test_every_loss_of_monais_that_takes_a_prediction_and_a_mask():
    def program():
        results = {}
        for name, kind in vars(L).items():
            if inspect.isclass(kind) and issubclass(kind, torch.nn.Module) and "Perceptual" not in name:
                logits = torch.rand(2, 2, 16, 16, requires_grad=True)
                try:
                    value = kind()(logits, torch.rand(2, 2, 16, 16).round())
                    results[name] = value, torch.autograd.grad(value.sum(), logits)
                except Exception as error:
                    results[name] = type(error).__name__
        assert sum(type(result) is tuple for result in results.values()) > 15
        return results

    with pytest.warns(UserWarning, match="mask"):
        same_as_stock(program)


def test_bad_input_raises_monais_own_error():
    def message():
        with pytest.raises(AssertionError) as raised:
            L.DiceLoss()(*pair())
        assert raised.value.__context__ is None
        return str(raised.value)

    assert "fastcore's version raised AssertionError" in same_as_stock(message).fallbacks["DiceLoss"][0]


def test_the_inputs_may_be_overwritten_before_the_backward_pass():
    def program():
        logits, labels = pair()
        loss = L.DiceLoss(**OPTIONS)(logits, labels)
        mask = logits.detach().numpy()
        mask[:] = mask > 0
        logits.detach().neg_(), labels.zero_()
        return torch.autograd.grad(loss, logits)

    assert same_as_stock(program).replaced == {"DiceLoss": 1}


@pytest.mark.parametrize("library", [L, fastcore.losses])
@pytest.mark.parametrize(
    ("name", "classes", "part", "kind"),
    [
        ("DiceCELoss", 3, "cross_entropy", "forward"),
        ("DiceCELoss", 3, "dice", "forward_pre"),
        ("DiceCELoss", 1, "binary_cross_entropy", "full_backward"),
        ("DiceFocalLoss", 3, "focal", "full_backward_pre"),
        ("DiceCELoss", 3, None, "forward"),
        ("DiceFocalLoss", 3, None, "forward_pre"),
    ],
)
def test_a_hook_on_a_part_or_on_all_modules_runs(library, name, classes, part, kind):
    def program(library):
        loss, seen = getattr(library, name)(sigmoid=True), []
        owner, prefix = (getattr(loss, part), "") if part else (torch.nn.modules.module, "module_")
        with getattr(owner, f"register_{prefix}{kind}_hook")(lambda module, *_: seen.append(type(module).__name__)):
            loss(torch.randn(2, classes, 4, requires_grad=True), torch.rand(2, classes, 4)).backward()
        return seen

    assert patched(lambda: program(library))[0] == program(L) != []


def test_where_no_kernel_runs_monais_code_does(calls):
    def program():
        logits, labels = (tensor.to("meta") for tensor in pair())
        return L.DiceCELoss(**OPTIONS)(logits, labels).shape

    report = same_as_stock(program)
    assert report.fallbacks == {name: ["no compiled kernel runs on meta"] for name in ("DiceCELoss", "DiceLoss")}
    assert calls == []


@pytest.mark.parametrize("library", [L, fastcore.losses])
def test_monais_code_runs_if_it_is_not_the_code_that_was_compared(calls, monkeypatch, library):
    monkeypatch.setattr(targets.TVERSKY.upstream, "reason", "it has changed")
    monkeypatch.setattr("monai.losses.tversky.compute_tp_fp_fn", lambda input, *_: 3 * (input.sum((2, 3)),))
    expected = seeded(step(lambda: L.TverskyLoss(**OPTIONS)))
    assert_same(patched(step(lambda: library.TverskyLoss(**OPTIONS)))[0], expected, 0)
    assert calls == []
    patched(step(lambda: library.DiceLoss(**OPTIONS)))
    assert calls == [("cpp", "forward"), ("cpp", "backward")]


def test_a_forced_backend_that_cannot_run_still_raises():
    with backend.use("cuda"), pytest.raises(backend.BackendError):
        patched(step(lambda: L.DiceLoss(**OPTIONS), torch.float64))


def test_a_loss_keeps_its_class_attributes_signature_and_pickle():
    loss = L.DiceCELoss(**OPTIONS)
    before = pickle.dumps(loss), inspect.signature(loss.forward), inspect.getfullargspec(loss.forward)
    patch.install()
    loss(*pair())
    assert (pickle.dumps(loss), inspect.signature(loss.forward), inspect.getfullargspec(loss.forward)) == before
    assert type(copy.deepcopy(loss)) is L.DiceCELoss


@pytest.mark.parametrize(
    "convert",
    [torch.jit.script, lambda loss: torch.compile(loss, backend="eager")],
    ids=["script", "compile"],
)
def test_torchscript_and_the_compiler_get_monais_code(convert):
    assert same_as_stock(step(lambda: convert(L.DiceLoss(**OPTIONS)))).replaced == {}


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("kind", [L.DiceLoss, L.DiceCELoss])
def test_a_loss_inside_an_activation_checkpoint(kind, is_reentrant, check):
    def program():
        logits, labels = pair()
        loss = checkpoint(kind(**OPTIONS), logits * 2, labels, use_reentrant=is_reentrant)
        loss.backward()
        return loss, logits.grad

    report = same_as_stock(program, check=check)
    assert (list(report.replaced), report.fallbacks) == ([kind.__name__], {})
