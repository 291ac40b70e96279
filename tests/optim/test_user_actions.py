"""Drives fastcore's optimizers and schedulers, and the stock ones, through the same random user actions.

After each action the parameters, gradients, states and rates must agree. Every place where the two scripts differ is
marked "Deliberate", and is one of the differences that docs/migration.md lists.
"""

import copy
import math
import pickle
import warnings

import monai.optimizers
import pytest
import torch
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.optim import lr_scheduler as stock

import fastcore.optim
from tests.optim.test_curves import cosine_lr
from tests.optim.test_lr_scheduler import stored

OPTIMIZERS = [
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"weight_decay": 0.2}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
]
# Each scheduler's original, and its arguments.
FUSABLE = {
    "CosineAnnealingLR": (stock.CosineAnnealingLR, (200, 0.001)),
    "CosineAnnealingWarmRestarts": (stock.CosineAnnealingWarmRestarts, (2, 2, 0.001)),
    "WarmupCosineSchedule": (monai.optimizers.WarmupCosineSchedule, (3, 12, 0.002)),
    "CosineLR": (cosine_lr, (9, 0.1)),
}
OTHERS = {"StepLR": (stock.StepLR, (3, 0.5)), "LinearLR": (stock.LinearLR, (0.25, 1.0, 4))}
SCHEDULERS = st.tuples(st.sampled_from([*FUSABLE, *FUSABLE, *OTHERS]), st.sampled_from([True, True, False]))
EDITS = {"weight_decay": 0.05, "maximize": True, "momentum": 0.5, "dampening": 0.2, "betas": (0.5, 0.9), "eps": 0.01}
LOAD_ORDERS = [
    ("build", "optimizer", "scheduler"),
    ("build", "scheduler", "optimizer"),
    ("optimizer", "build", "scheduler"),
]


def clamp_gradients(optimizer, *_):
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is not None:
                param.grad.clamp_(-0.7, 0.7)


def clamping_subclass(base):
    def step(self, closure=None):
        clamp_gradients(self)
        return base.step(self, closure)

    name = f"Clamping{base.__module__.partition('.')[0]}{base.__name__}"
    return globals().setdefault(name, type(name, (base,), {"step": step, "__module__": __name__}))  # so it pickles


class Wrapper:
    """As a Lookahead, EMA or logging wrapper is."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, closure=None):
        return self.inner.step(closure)


class Script:
    """One user's training script, with fastcore's imports or the stock ones."""

    def __init__(self, ours, device, name, options, subclass, tied, max_norm):
        self.ours, self.device, self.options, self.max_norm = ours, device, options, max_norm
        self.kind = getattr(fastcore.optim if ours else torch.optim, name)
        self.kind = clamping_subclass(self.kind) if subclass else self.kind
        self.params = [self.new_param(size) for size in (3, 5, 2)]
        first, second, third = self.params
        self.build_optimizer([{"params": [first, second] + [first] * tied}, {"params": [third], "lr": 0.03}])
        self.scheduler, self.scaler, self.hook_calls = None, torch.amp.GradScaler(device, init_scale=256.0), []

    def new_param(self, size):
        return torch.linspace(-1, 2, size, dtype=torch.float64, device=self.device).requires_grad_()

    def build_optimizer(self, groups):
        options = {key: value for key, value in self.options.items() if self.ours or key != "fused"}
        extra = {"max_grad_norm": self.max_norm} if self.ours else {"foreach": False}
        self.optimizer = self.kind(groups, lr=0.1, **options, **extra)

    def build_scheduler(self, name, fused):
        original, arguments = (FUSABLE | OTHERS)[name]
        if self.ours and name in FUSABLE:
            self.scheduler = getattr(fastcore.optim.lr_scheduler, name)(self.optimizer, *arguments, fused=fused)
        else:
            self.scheduler = original(self.optimizer, *arguments)

    def step(self, how, wrapped, set_to_none, step_scheduler):
        optimizer = Wrapper(self.optimizer) if wrapped else self.optimizer

        def backward():
            optimizer.zero_grad(set_to_none)
            loss = sum((2 * param).sin().sum() + 0.1 * param.square().sum() for param in self.params)
            loss = loss * math.inf if how == "overflow" else loss
            (loss if how in ("plain", "closure") else self.scaler.scale(loss)).backward()

        if how == "closure":
            optimizer.step(backward)
        else:
            backward()
            if how == "unscale first":
                self.scaler.unscale_(optimizer)
            if how == "plain":
                optimizer.step()
            else:
                self.scaler.step(optimizer)
                self.scaler.update()
        if how == "overflow":
            optimizer.zero_grad()
        if self.scheduler and step_scheduler:
            self.scheduler.step()

    def resize_scheduler(self):
        """An ordinary scheduler needs this after a group is added or removed."""
        count = len(self.optimizer.param_groups)
        self.scheduler.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in self.optimizer.param_groups]
        if hasattr(self.scheduler, "lr_lambdas"):
            self.scheduler.lr_lambdas = self.scheduler.lr_lambdas[:1] * count

    def snapshot(self):
        """Every number that matters, by name."""
        numbers = {"scale": self.scaler.get_scale(), "hook calls": len(self.hook_calls)}
        numbers["last_epoch"] = self.scheduler.last_epoch if self.scheduler else -1
        numbers |= {("lr", index): float(group["lr"]) for index, group in enumerate(self.optimizer.param_groups)}
        for index, param in enumerate(self.params):
            for key, tensor in {"param": param, "grad": param.grad, **self.optimizer.state.get(param, {})}.items():
                values = [] if tensor is None else tensor.view(-1).tolist()
                numbers |= {(key, index, element): value for element, value in enumerate(values)}
        return numbers


class UserActions(RuleBasedStateMachine):
    device = "cpu"

    @initialize(
        optimizer=st.sampled_from(OPTIMIZERS),
        variant=st.sampled_from(["plain", "subclass", "fused=True", "max_grad_norm", "both"]),
        tied=st.booleans(),
        scheduler=st.none() | SCHEDULERS | SCHEDULERS,
    )
    def start(self, optimizer, variant, tied, scheduler):
        name, options = optimizer
        # Deliberate: with fused=True the step unscales, so what runs around it sees scaled gradients, as in torch.
        self.unscales = variant in ("fused=True", "both")
        self.max_norm = 1.5 if variant in ("max_grad_norm", "both") else None
        # Deliberate: with fused=True a tied parameter's gradient is unscaled once. GradScaler does it once per entry.
        arguments = name, options | {"fused": self.unscales or None}, variant == "subclass", tied and not self.unscales
        self.scripts = self.ours, self.stock = [Script(o, self.device, *arguments, self.max_norm) for o in (1, 0)]
        self.scheduler_name, self.fused, self.steps_since_built, self.handed_over_from = None, False, 0, None
        self.clip_in_the_stock_step()
        if scheduler:
            self.swap_scheduler(scheduler, unfuse_first=False)

    def clip_in_the_stock_step(self):
        """Deliberate: `max_grad_norm` stands for `clip_grad_norm_(model.parameters())`, last before the update."""
        if self.max_norm:
            optimizer, real_step = self.stock.optimizer, self.stock.kind.step

            def step(optimizer, closure=None):
                def clip():
                    closure and closure()
                    torch.nn.utils.clip_grad_norm_(self.stock.params, self.max_norm)

                return real_step(optimizer, clip)

            optimizer.step = step.__get__(optimizer)

    @rule(
        count=st.integers(1, 3),
        how=st.sampled_from(["plain", "closure", "scaled", "unscale first", "overflow"]),
        wrapped=st.booleans(),
        set_to_none=st.booleans(),
        step_scheduler=st.sampled_from([True, True, False]),
    )
    def train(self, count, how, wrapped, set_to_none, step_scheduler):
        for _ in range(count):
            # Deliberate: a fused schedule advances with each step that is taken, and `scheduler.step()` does nothing.
            stock_steps_scheduler = how != "overflow" if self.fused else step_scheduler
            self.ours.step(how, wrapped and not self.unscales, set_to_none, step_scheduler)
            self.stock.step(how, wrapped, set_to_none, stock_steps_scheduler)
            self.steps_since_built += how != "overflow"
        if self.scheduler_name and stock_steps_scheduler:
            rates = [[float(rate) for rate in script.scheduler.get_last_lr()] for script in self.scripts]
            assert rates[0] == pytest.approx(rates[1], rel=1e-9, abs=1e-15)

    @rule(how=st.sampled_from(["plain", "scaled"]))
    def train_as_usual(self, how):
        self.train(1, how, wrapped=False, set_to_none=True, step_scheduler=True)

    @precondition(lambda self: not self.unscales)
    @rule()
    def register_hooks(self):
        for script in self.scripts:
            script.optimizer.register_step_pre_hook(clamp_gradients)
            if script.kind.__module__ != __name__:  # torch may run a subclass's hooks twice, by what was built before
                script.optimizer.register_step_post_hook(lambda *_, calls=script.hook_calls: calls.append(1))

    @precondition(lambda self: len(self.ours.optimizer.param_groups) < 4)
    @rule(appended=st.booleans())
    def add_a_group(self, appended):
        for script in self.scripts:
            script.params.append(script.new_param(4))
            group = {"params": script.params[-1:], "lr": 0.05}
            if appended and not self.fused:
                script.optimizer.param_groups.append(script.optimizer.defaults | group)
            else:
                script.optimizer.add_param_group(group)
            if self.scheduler_name and not (script.ours and self.fused):
                script.resize_scheduler()
        if self.fused:  # Deliberate: the group joins a fused schedule at the current step.
            twin = Script(False, self.device, "SGD", {}, False, False, None)
            twin.optimizer.param_groups[0]["lr"] = 0.05
            twin.build_scheduler(self.scheduler_name, False)
            for _ in range(self.stock.scheduler.last_epoch):
                twin.scheduler.step()
            self.stock.optimizer.param_groups[-1]["lr"] = twin.optimizer.param_groups[0]["lr"]

    @precondition(lambda self: len(self.ours.optimizer.param_groups) > 1)
    @rule(index=st.sampled_from([1, -1]))
    def remove_a_group(self, index):
        for script in self.scripts:
            (param,) = script.optimizer.param_groups.pop(index)["params"]
            script.optimizer.state.pop(param, None)
            script.params = [kept for kept in script.params if kept is not param]
            if self.scheduler_name and not (script.ours and self.fused):
                script.resize_scheduler()

    @rule(key=st.sampled_from(list(EDITS)), index=st.sampled_from([0, -1]))
    def edit_an_option(self, key, index):
        for script in self.scripts:
            if key in (group := script.optimizer.param_groups[index]):
                group[key] = EDITS[key]

    @rule(index=st.sampled_from([0, -1]))
    def set_a_rate_by_hand(self, index):
        for script in self.scripts:
            script.optimizer.param_groups[index]["lr"] = 0.07
        if self.fused:  # Deliberate: that needs `unfuse()`.
            self.unfuse()

    @precondition(lambda self: self.fused)
    @rule()
    def unfuse(self):
        self.ours.scheduler.unfuse()
        self.fused = False

    @rule(how=st.sampled_from(["new list", "new dicts", "new dicts in place", "one new dict"]))
    def reassign_the_groups(self, how):
        for script in self.scripts:
            groups = script.optimizer.param_groups
            if how == "new dicts in place":
                groups[:] = map(dict, groups)
            elif how == "one new dict":
                groups[-1] = dict(groups[-1])
            else:
                script.optimizer.param_groups = list(map(dict, groups) if how == "new dicts" else groups)

    @rule()
    def freeze_or_unfreeze(self):
        for script in self.scripts:
            script.params[1].requires_grad_(not script.params[1].requires_grad)

    @rule()
    def reset_the_state(self):
        for script in self.scripts:
            script.optimizer.state.clear()

    @rule(scheduler=SCHEDULERS, unfuse_first=st.booleans())
    def swap_scheduler(self, scheduler, unfuse_first):
        name, fused = scheduler[0], scheduler[1] and scheduler[0] in FUSABLE
        # Deliberate: a scheduler that is built before a fused one's first step waits until it changes a rate.
        if self.fused and (unfuse_first or not self.steps_since_built):
            self.unfuse()
        self.handed_over_from = self.scheduler_name if self.fused and not fused else None
        for script in self.scripts:
            script.build_scheduler(name, fused)
        self.scheduler_name, self.fused, self.steps_since_built = name, fused, 0

    @rule(order=st.sampled_from(LOAD_ORDERS), from_the_other=st.booleans(), restart=st.booleans())
    def save_and_load(self, order, from_the_other, restart):
        parts = [[script.optimizer, script.scheduler] for script in self.scripts]
        saved = [stored([part and part.state_dict() for part in pair]) for pair in parts]
        if from_the_other and self.scheduler_name != "CosineLR" and not self.unscales:  # its original has no arguments
            saved.reverse()
            self.handed_over_from = None
        for script, (optimizer_state, scheduler_state) in zip(self.scripts, saved, strict=True):
            if restart:
                script.build_optimizer([{"params": group["params"]} for group in script.optimizer.param_groups])
                if script.ours and self.handed_over_from:  # as Lightning resumes during weight averaging
                    script.build_scheduler(self.handed_over_from, True)
                elif not script.ours:
                    self.clip_in_the_stock_step()
            # Deliberate: an original that has stepped resumes at the right rate only if it is built first.
            any_order = self.scheduler_name in FUSABLE and (self.fused or scheduler_state["last_epoch"])
            for action in order if script.ours and any_order else LOAD_ORDERS[0]:
                if action == "optimizer":
                    script.optimizer.load_state_dict(optimizer_state)
                elif action == "scheduler" and scheduler_state:
                    script.scheduler.load_state_dict(scheduler_state)
                elif action == "build" and scheduler_state and restart:
                    script.build_scheduler(self.scheduler_name, self.fused)
        self.steps_since_built *= not restart

    @rule(clone=st.sampled_from([copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts))]))
    def continue_with_a_copy(self, clone):
        for script in self.scripts:
            grads = [param.grad for param in script.params]
            parts = script.params, script.optimizer, script.scheduler
            script.params, script.optimizer, script.scheduler = (clone if script.ours else copy.deepcopy)(parts)
            for param, grad in zip(script.params, grads, strict=True):
                param.grad = grad
        self.clip_in_the_stock_step()

    @invariant()
    def both_scripts_agree(self):
        # `clip_grad_norm_` and the step differ in where they round to float32.
        tolerance = {"rel": 1e-5, "abs": 1e-6} if self.max_norm else {"rel": 1e-8, "abs": 1e-10}
        assert self.ours.snapshot() == pytest.approx(self.stock.snapshot(), **tolerance)


def test_any_sequence_of_actions_trains_as_stock_does(backend, request):
    machine = type("UserActions", (UserActions,), {"device": backend.device})
    budget = settings(max_examples={"cpp": 40, "reference": 20, "cuda": 3}[backend.name], stateful_step_count=20)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of tied parameters, hand-overs and the like
        run_state_machine_as_test(seed(request.node.name)(machine), settings=budget)
    assert set(backend.ran()) == {"step"}
