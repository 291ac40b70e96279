"""What all optimizers do around the update: unscaling, clipping, hooks and launches."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import fastcore.optim
from fastcore import backend as backends
from fastcore.optim import SGD, Adam, AdamW
from fastcore.optim.lr_scheduler import WarmupCosineSchedule
from tests.optim.pair import Pair, tensors

KINDS = [{"kind": "Adam"}, {"kind": "AdamW", "weight_decay": 0.3}, {"kind": "SGD", "momentum": 0.9}]
kinds = pytest.mark.parametrize("options", KINDS, ids=lambda options: options["kind"])


@kinds
def test_the_signature_is_torchs(options):
    ours, theirs = (inspect.signature(getattr(m, options["kind"])).parameters for m in (fastcore.optim, torch.optim))
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@kinds
@pytest.mark.parametrize("scale", [None, 1024.0])
@pytest.mark.parametrize("max_grad_norm", [None, 0.5, 1e3])
def test_unscaling_and_clipping(backend, options, scale, max_grad_norm):
    params = tensors(backend) + tensors(backend, [(1100,)], torch.float64)
    groups = lambda p: [{"params": p[:3], "lr": 0.1}, {"params": p[3:]}]  # noqa: E731
    pair = Pair(params, groups, **options, max_grad_norm=max_grad_norm)
    pair.step(2, scale=scale)
    if scale:
        pair.step(scale=scale, found_inf=True)
    pair.step(scale=scale, skip={2})
    assert backend.ran() == ["step"] * (4 if scale else 3)
    pair.check()


def test_the_norm_of_large_scaled_gradients_does_not_overflow(backend):
    pair = Pair(tensors(backend), max_grad_norm=1.0)
    pair.step(scale=2.0**70)
    pair.check()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_gradient_spreads_as_in_clip_grad_norm(backend):
    params = [t.requires_grad_() for t in tensors(backend, [(3,), (4,)])]
    params[0].grad, params[1].grad = torch.full_like(params[0], torch.nan), torch.ones_like(params[1])
    optimizer = SGD(params, max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm.isnan()
    assert params[1].isnan().all()


@kinds
@pytest.mark.parametrize(("fused", "unscale_first"), [(True, False), (True, True), (None, False)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_under_grad_scaler_a_skipped_step_leaves_the_schedule(backend, options, fused, unscale_first):
    results = []
    for ours in (True, False):
        param = torch.linspace(1, 2, 9, device=backend.device).requires_grad_()
        given = {k: v for k, v in options.items() if k != "kind"}
        given |= {"max_grad_norm": 2.0, "fused": fused} if ours else {}
        optimizer = getattr(fastcore.optim if ours else torch.optim, options["kind"])([param], lr=0.1, **given)
        scheduler = WarmupCosineSchedule(optimizer, 2, 9, fused=ours)
        scaler = torch.amp.GradScaler(backend.device)
        for factor in (torch.inf, 1, 2, torch.inf, 0.1, 1):
            optimizer.zero_grad()
            scaler.scale(factor * param.square().sum()).backward()
            if unscale_first or not ours:
                scaler.unscale_(optimizer)
            norm = None if ours else torch.nn.utils.clip_grad_norm_(param, 2.0)
            scaler.step(optimizer)
            scaler.update()
            if factor != torch.inf:
                scheduler.step()
        norm = optimizer.grad_norm if ours else norm
        results.append((param, param.grad, norm, scheduler.last_epoch, float(scheduler.get_last_lr()[0])))
    assert backend.ran() == ["step"] * (6 if fused else 4)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", [Adam, AdamW, SGD])
@pytest.mark.parametrize("fused", [None, False, True])
def test_only_with_fused_true_is_the_step_given_scaled_gradients(calls, kind, fused):
    param, scaler, seen = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=8.0), []
    optimizer = kind([param], fused=fused)
    optimizer.register_step_pre_hook(lambda *_: seen.append(param.grad.item()))
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert (seen, param.grad.item(), calls) == ([8 if fused else 1], 1, [("cpp", "step")])


@pytest.mark.parametrize("options", [*KINDS, KINDS[2] | {"dampening": 0.3}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_tied_parameter_is_updated_once_per_entry(backend, options, dtype):
    params = tensors(backend, [(5,), (1100,)], dtype)
    pair = Pair(params, lambda p: [p[0], p[1], p[0], p[1], p[0]], **options, lr=0.1)
    pair.step(1 if dtype == torch.bfloat16 else 3)
    assert set(backend.ran()) == {"step"}
    pair.check(**{"rtol": 0.02, "atol": 0.02} if dtype == torch.bfloat16 else {})


@kinds
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_tied_parameters_gradient_is_unscaled_and_clipped_once(backend, options):
    pair = Pair(tensors(backend, [(5,), (7,)]), lambda p: [*p, p[0]], **options, lr=0.1, max_grad_norm=0.5)
    pair.step(scale=4.0, found_inf=True)
    pair.step(2, scale=4.0)
    pair.check()


@kinds
@pytest.mark.parametrize("extension", [True, False], ids=["", "without the extension"])
@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_parameters_that_share_memory_are_updated_in_order(backend, monkeypatch, options, extension, max_norm):
    if backend.name == "cuda" and not extension:
        monkeypatch.setattr("fastcore._ops.step.tables.extension", lambda: None)
    views = slice(600, 1500), slice(1100), slice(1500, None), slice(1, 9)  # only the third is apart from the others
    memory = torch.randn(1600, device=backend.device)
    exact = memory.cpu().double()
    params, copies = ([whole[view].requires_grad_() for view in views] for whole in (memory, exact))
    options = {"lr": 0.1, "weight_decay": 0.5} | options
    kind = options.pop("kind")
    ours = getattr(fastcore.optim, kind)(params, **options, max_grad_norm=max_norm)
    theirs = getattr(torch.optim, kind)(copies, **options, foreach=False)
    for _ in range(2):
        for param, twin in zip(params, copies, strict=True):
            param.grad = torch.randn_like(param)
            twin.grad = param.grad.cpu().double()
        torch.nn.utils.clip_grad_norm_(copies, max_norm or torch.inf)
        ours.step()
        theirs.step()
        launches = len(backend.ran())
    torch.testing.assert_close(memory.cpu(), exact.float())
    assert launches == (1 if backend.name == "cpp" and not max_norm else 3)  # the interpreter would hide a race


def test_a_step_with_no_groups_does_nothing():
    optimizer = SGD([torch.ones(1)])
    optimizer.param_groups = []
    assert optimizer.step(lambda: 3) == 3


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: pickle.loads(pickle.dumps(x, 0))],
    ids=["deepcopy", "pickle", "protocol 0"],
)
@pytest.mark.parametrize("kind", [Adam, AdamW, SGD])
def test_a_copy_keeps_clipping(clone, kind):
    twin = clone(kind([torch.ones(4, requires_grad=True)], max_grad_norm=0.5))
    (param,) = twin.param_groups[0]["params"]
    param.grad = torch.ones(4)
    twin.step()
    assert (type(twin), twin.grad_norm) == (kind, 2)
    assert param.grad.tolist() == pytest.approx([0.25] * 4)


@pytest.mark.parametrize("value", [0, -1.0, float("nan")])
def test_a_bad_norm_is_refused(value):
    with pytest.raises(ValueError, match="max_grad_norm must be positive"):
        SGD([torch.ones(1)], max_grad_norm=value)


def test_global_hooks_subclasses_and_the_profiler_see_one_step():
    class Logged(Adam):
        def step(self, closure=None):
            return super().step(closure)

    param, seen = torch.ones(3, requires_grad=True), []
    with register_optimizer_step_post_hook(lambda optimizer, *_: seen.append(type(optimizer))):
        Adam([param]).step(), Logged([param]).step()
    assert seen == [Adam, Logged]
    with torch.profiler.profile() as profile:
        SGD([param]).step()
    assert [event.name for event in profile.events()].count("Optimizer.step#SGD.step") == 1


def test_a_compiled_training_step(calls):
    pair = Pair([torch.randn(5)], lr=0.1)
    torch.compiler.reset()
    compiled = torch.compile(lambda step=pair.ours.step: step(), backend="eager")
    pair.ours.step = compiled
    pair.step(3)
    pair.check()
    assert calls == [("cpp", "step")] * 3


@kinds
def test_dtensor_parameters_behave_as_in_torch(tmp_path, options):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.FileStore(str(tmp_path / "s"), 1), rank=0, world_size=1
    )
    try:
        mesh, results = init_device_mesh("cpu", (1,)), []
        for ours in (True, False):
            param = torch.nn.Parameter(distribute_tensor(torch.linspace(1, 2, 6), mesh, [Shard(0)]))
            given = {k: v for k, v in options.items() if k != "kind"} | ({"max_grad_norm": 2.0} if ours else {})
            optimizer = getattr(fastcore.optim if ours else torch.optim, options["kind"])([param], lr=0.1, **given)
            for _ in range(2):
                param.grad = param.detach().square()
                if not ours:
                    torch.nn.utils.clip_grad_norm_(param, 2.0)
                optimizer.step()
            results.append(param.full_tensor())
        torch.testing.assert_close(*results)
    finally:
        torch.distributed.destroy_process_group()


@pytest.fixture
def cuda_backend(backend):
    if backend.name != "cuda":
        pytest.skip("only the cuda backend launches kernels")
    return backend


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_launches_depend_on_the_dtypes_alone(cuda_backend, monkeypatch, max_grad_norm):
    from fastcore.kernels import _step as kernels

    params = tensors(cuda_backend, [(3,)] * 5) + tensors(cuda_backend, [(3,)] * 5, torch.float64)
    pair = Pair(params, lambda p: [{"params": [t]} for t in p], max_grad_norm=max_grad_norm)
    launches, kernel = [], type(kernels.step_update_kernel)
    monkeypatch.setattr("fastcore._compat.triton_launch.can_launch_directly", lambda: False)  # or `run` is passed by
    run = kernel.run
    monkeypatch.setattr(kernel, "run", lambda self, *a, **k: launches.append(self.fn.__name__) or run(self, *a, **k))
    pair.step(scale=2.0)
    clipping = ["grad_norm_kernel"] * 2 * bool(max_grad_norm)
    assert launches == [*clipping, "step_scalars_kernel", "step_update_kernel", "step_update_kernel"]


@kinds
def test_the_kernels_run_without_the_extension(cuda_backend, monkeypatch, options):
    from fastcore._ops.step import tables as step_tables

    monkeypatch.setattr(step_tables, "extension", lambda: None)
    pair = Pair(tensors(cuda_backend), **options | ({"dampening": 0.5} if "momentum" in options else {}), lr=0.1)
    pair.step(2, skip={2})
    pair.step(2, layout=lambda grad: grad.mT.contiguous().mT if grad.dim() > 1 else grad)
    assert cuda_backend.ran() == ["step"] * 4
    pair.check()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", [Adam, SGD])
def test_on_a_gpu_a_graph_follows_the_schedule_without_a_sync(kind):
    results = []
    for replayed in (True, False):
        param = torch.linspace(1, 2, 5000, device="cuda").requires_grad_()
        param.grad = torch.ones_like(param)
        optimizer = kind([param], lr=0.1, max_grad_norm=5.0)
        scheduler = WarmupCosineSchedule(optimizer, 3, 9, fused=True)
        with backends.use("cuda"):
            optimizer.step()
            if replayed:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    optimizer.step()
            torch.cuda.set_sync_debug_mode("error")
            try:
                for _ in range(5):
                    graph.replay() if replayed else optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        results.append((param, scheduler.last_epoch, scheduler.get_last_lr()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
