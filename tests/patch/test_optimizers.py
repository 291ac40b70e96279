import pickle

import pytest
import torch
from torch import optim

import fastcore.optim
from fastcore import patch
from tests.patch.comparing import same_as_stock


def training(build, dtype=torch.float32, step=lambda optimizer, closure: (closure(), optimizer.step())[0]):
    def program():
        weights = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((3, 4), (5,), (2,))]
        optimizer, events = build(weights), []
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        optimizer.register_step_post_hook(lambda *_: events.append("hook"))

        def closure():
            optimizer.zero_grad()
            loss = weights[0].sin().sum().abs() + weights[1].square().sum().abs()
            loss.backward()
            return loss

        for _ in range(4):
            events.append(step(optimizer, closure))
            scheduler.step()
        assert b"fastcore" not in pickle.dumps([optimizer.state_dict(), optimizer.__getstate__()])
        state = optimizer.state_dict()
        return weights, events, state["param_groups"], {k: dict(sorted(v.items())) for k, v in state["state"].items()}

    return program


class Clipping(optim.AdamW):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        return super().step(closure)


class FirstOnly(optim.Adam):
    def _init_group(self, group, *lists):
        return super()._init_group(group | {"params": group["params"][:1]}, *lists)


BUILDS = {
    "Adam": lambda weights: optim.Adam(weights, amsgrad=True, weight_decay=0.1),
    "AdamW": lambda weights: optim.AdamW([{"params": weights[:1], "eps": 0.1}, {"params": weights[1:]}], fused=True),
    "SGD": lambda weights: optim.SGD(weights, momentum=0.9, nesterov=True),
    "Clipping": Clipping,
}


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.filterwarnings("error")
def test_steps_hooks_schedules_and_state_are_torchs(calls, name):
    assert same_as_stock(training(BUILDS[name]), check=True).replaced == {name: 4}
    assert set(calls) == {("cpp", "step")}


def test_a_closure_runs_once_and_its_loss_is_returned():
    program = training(optim.Adam, torch.float64, lambda optimizer, closure: optimizer.step(closure=closure))
    assert same_as_stock(program, 1e-12).replaced == {"Adam": 4}


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (training(FirstOnly), "the subclass overrides _init_group"),
        (training(optim.Adam, torch.bfloat16), "torch.bfloat16 parameters of type Tensor"),
        (training(optim.Adam, torch.complex64), "torch.complex64 parameters of type Tensor"),
    ],
)
def test_what_is_unsupported_runs_torchs_code(calls, program, reason):
    assert list(same_as_stock(program, 0).fallbacks.values()) == [[reason]]
    assert calls == []


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_an_overflow(fused):
    def program():
        weight, scaler = torch.ones(3, requires_grad=True), torch.amp.GradScaler("cpu")
        optimizer = optim.Adam([weight], 0.1, fused=fused)
        for factor in (1.0, torch.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale((factor * weight).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight, scaler.get_scale(), optimizer.state[weight]["step"]

    assert "Adam" in same_as_stock(program, check=True).replaced


def test_one_optimizer_steps_before_under_and_after_the_patch():
    switches = iter([patch.install, lambda: None, patch.uninstall, lambda: None])
    expected = training(optim.AdamW)()
    torch.manual_seed(0)
    found = training(optim.AdamW, step=lambda optimizer, closure: (closure(), optimizer.step(), next(switches)()))()
    torch.testing.assert_close((found[0], found[3]), (expected[0], expected[3]))
    assert patch.report().replaced == {"AdamW": 2}


def test_the_drop_in_is_left_alone():
    assert same_as_stock(training(fastcore.optim.AdamW), 0).replaced == {}
