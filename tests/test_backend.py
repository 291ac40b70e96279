import multiprocessing
import re
import sys
import threading
import warnings
from unittest.mock import Mock

import pytest
import torch

from fastcore import backend
from fastcore._ops import select
from fastcore._ops.dice.spec import DiceSpec
from fastcore.losses import DiceBceMultilabelLoss
from fastcore.optim import Adam
from tests.support import ROOT, python

needs_the_extension = pytest.mark.skipif(not select.extension(), reason="installed without the extension")


def step(size=8, dtype=torch.float32):
    param = torch.linspace(-2, 2, 2 * size, dtype=dtype).view(1, 2, size).requires_grad_()
    DiceBceMultilabelLoss()(param, param.detach() > 0).backward()
    Adam([param]).step()
    return param.detach()


@pytest.fixture
def fresh(monkeypatch):
    """Selection as in a new process."""
    for name in ("_load_errors", "_forced", "_warned"):
        monkeypatch.setattr(select, name, type(getattr(select, name))())
    select.implementation.cache_clear()
    select._import_extension.cache_clear()
    yield
    select.implementation.cache_clear()
    select._import_extension.cache_clear()


def ran(calls):
    names = {name for name, _ in calls}
    calls.clear()
    return names


def test_use_overrides_the_environment_which_overrides_the_default(calls, monkeypatch):
    step()
    assert ran(calls) == {"cpp"}
    monkeypatch.setenv("FASTCORE_BACKEND", "reference")
    step()
    assert ran(calls) == {"reference"}
    assert backend.explain()["dice"] == backend.Choice("reference", "forced by FASTCORE_BACKEND")
    with backend.use("cpp"):
        step()
    assert ran(calls) == {"cpp"}


@needs_the_extension
def test_use_nests_and_ends_with_an_exception():
    with backend.use("reference"):
        with pytest.raises(ZeroDivisionError), backend.use("auto"):
            1 / (backend.explain()["adam"].backend != "cpp")
        assert backend.explain()["adam"].backend == "reference"
    assert backend.explain()["adam"].backend == "cpp"


def test_a_bare_call_lasts_and_reaches_other_threads(fresh, calls):
    backend.use("reference")
    thread = threading.Thread(target=step)
    thread.start()
    thread.join()
    assert ran(calls) == {"reference"}


def test_backward_runs_where_forward_did(calls):
    pred = torch.ones(1, 1, 4, requires_grad=True)
    with backend.use("reference"):
        loss = DiceBceMultilabelLoss()(pred, pred.detach())
    loss.backward()
    assert ran(calls) == {"reference"}


def test_the_docs_list_every_op():
    table = (ROOT / "docs/backends.md").read_text(encoding="utf-8").split("## Ops")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]*)", table, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(backend.explain())


def test_the_variable_is_read_at_every_call(calls, monkeypatch):
    step()
    monkeypatch.setenv("FASTCORE_BACKEND", "reference")
    assert select.cpu_implementation("dice") is None
    monkeypatch.delenv("FASTCORE_BACKEND")
    assert select.cpu_implementation("dice") is select.implementation("dice", "cpp")


def test_unknown_names(monkeypatch):
    with pytest.raises(ValueError, match="auto, cpp, cuda, reference; got 'triton'"):
        backend.use("triton")
    monkeypatch.setenv("FASTCORE_BACKEND", "gpu")
    with pytest.raises(backend.BackendError, match=r"FASTCORE_BACKEND must be one of .* got 'gpu'"):
        step()


@needs_the_extension
def test_a_forced_backend_never_falls_back(monkeypatch):
    with backend.use("cpp"), pytest.raises(backend.BackendError, match=r"only reference covers torch\.float64 logits"):
        step(dtype=torch.float64)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with backend.use("cuda"), pytest.raises(backend.BackendError, match="takes cuda tensors, and these are on cpu"):
        step()


def test_a_missing_extension_warns_once_or_raises_if_forced(fresh, monkeypatch):
    with backend.use("reference"):
        expected = step()
    for name in [
        name for name in sys.modules if name.startswith("fastcore._ops") and name.endswith((".cpu", ".extension"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "fastcore._C", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(torch.equal(step(), expected) for _ in range(2))
    (warning,) = caught
    assert warning.category is backend.BackendWarning
    assert "C++ extension did not load" in str(warning.message)
    assert "Reinstall" in str(warning.message)
    assert backend.instruction_set() is None
    with backend.use("cpp"), pytest.raises(backend.BackendError, match="did not load"):
        step()


@pytest.mark.skipif(torch.cuda.is_available(), reason="sends CPU tensors to the interpreter")
@pytest.mark.parametrize(("op", "kernel"), [("dice", "dice_backward_kernel"), ("adam", "step_update_kernel")])
def test_a_gpu_kernel_that_disagrees_is_not_used(fresh, monkeypatch, op, kernel):
    pytest.importorskip("triton")

    class Idle:
        def __getitem__(self, grid):
            return lambda *args, **options: [a.zero_() for a in args[4:5]]

    monkeypatch.setattr(select.implementation(op, "cuda").kernels, kernel, Idle())
    monkeypatch.setitem(select._NATIVE, "cpu", "cuda")
    monkeypatch.setenv("FASTCORE_BACKEND", "auto")  # or the shortcut for CPU tensors would not look at that table
    sharing = {"adam", "sgd"} if op == "adam" else {op}
    random_state = torch.get_rng_state()
    with pytest.warns(backend.BackendWarning, match=f"{op} kernels failed their first-use check"):
        step()
    assert {name for name, choice in backend.explain().items() if "unavailable" in choice.reason} == sharing
    assert torch.equal(torch.get_rng_state(), random_state)


def failing_on_first_use(monkeypatch, errors):
    """Sends CPU tensors to the cuda backend, whose check of each of these ops raises its error."""
    pytest.importorskip("triton")
    monkeypatch.setitem(select._NATIVE, "cpu", "cuda")
    monkeypatch.setenv("FASTCORE_BACKEND", "auto")
    for op, error in errors.items():
        monkeypatch.setattr(select.implementation(op, "cuda"), "self_check", Mock(side_effect=error))


def test_each_broken_gpu_kernel_warns_once(fresh, monkeypatch):
    errors = {"dice": RuntimeError("first"), "norm": RuntimeError("second")}
    failing_on_first_use(monkeypatch, errors)
    with pytest.warns(backend.BackendWarning) as caught:
        assert {select.select(op, torch.device("cpu")) for op in [*errors] * 2} == {"reference"}
    first, second = (str(warning.message) for warning in caught)
    assert "dice kernels" in first
    assert "norm kernels" in second
    assert "FASTCORE_BACKEND" not in first


def test_a_missing_cupy_is_explained_without_a_warning(fresh, monkeypatch):
    failing_on_first_use(monkeypatch, {"gather": ModuleNotFoundError("No module named 'cupy'", name="cupy")})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert select.select_if_compiled("gather", torch.device("cpu")) is None
    assert select.choose("gather", torch.device("cpu")).reason == "cuda is unavailable: CuPy is not installed"


def large_step(tensors):
    DiceBceMultilabelLoss()(*tensors)
    sys.exit(backend.threads() != 1)


@needs_the_extension
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    tensors = torch.rand(2, 1, 2, 200_000).unbind()
    DiceBceMultilabelLoss()(*tensors)
    child = multiprocessing.get_context("fork").Process(target=large_step, args=(tensors,), daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@needs_the_extension
def test_the_instruction_set_can_be_chosen():
    code = "from fastcore import backend; print(backend.instruction_set())"
    lowest = select.extension().supported_isas()[0]
    assert python(code, env={"FASTCORE_ISA": lowest}).stdout.strip() == lowest
    assert "FASTCORE_ISA is 'mmx'" in python(code, env={"FASTCORE_ISA": "mmx"}, check=False).stderr


def test_the_light_modules_import_nothing_heavy():
    code = "import sys, fastcore.optim, fastcore.losses; print({'monai', 'triton', 'cupy'} & set(sys.modules))"
    assert python(code).stdout.strip() == "set()"


@needs_the_extension
@pytest.mark.parametrize(
    "damage",
    [
        {0: "text"},
        {0: torch.ones(1, 2, 8).long()},
        {0: torch.ones(1, 2, 8, device="meta")},
        {1: torch.ones(1, 2, 7)},
        {1: torch.ones(1, 2, 8).cfloat()},
        {2: torch.ones(3)},
        {3: DiceSpec(form=9)},
        {3: DiceSpec(indices=True)},
        {3: DiceSpec(first_term_channel=-1)},
        {3: DiceSpec()[1:]},
        {4: torch.ones(1, 2, 2)},
        {5: torch.ones(3)},
        {6: torch.ones(1, 2, 1).expand(1, 2, 8)},
        {6: torch.ones(1, 2, 8).half()},
    ],
)
def test_the_extension_checks_what_it_is_given(damage):
    full = torch.ones(1, 2, 8)
    arguments = dict(enumerate([full, full, None, DiceSpec(), torch.ones(1, 2, 3), torch.ones(()), full.clone(), 1]))
    select.extension().dice_backward(*arguments.values())
    with pytest.raises((ValueError, TypeError, RuntimeError, BufferError)):
        select.extension().dice_backward(*(arguments | damage).values())
