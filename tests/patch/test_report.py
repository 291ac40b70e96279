"""What the report says, and that the sampling behind its times leaves the program alone. No test reads a real clock."""

import gc
import io
import json
import math
import signal
import sys
import threading

import monai
import pytest
import torch
from torch import nn

from fastcore import patch
from fastcore._targets import compare
from fastcore._targets.difference import Difference
from fastcore.patch import _install, _replacement
from fastcore.patch._log import Log
from fastcore.patch._options import Options
from fastcore.patch._report import make_report
from fastcore.patch._stacks import Finding, explain
from tests.patch.comparing import patched

NO_OPTIONS = Options(frozenset(), 0)


class Slices(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.rand(1, 8, 8)


class WrappedLoss(nn.Module):
    def forward(self, input, target):
        return monai.losses.DiceLoss()(input, target)


def test_a_loss_that_an_earlier_patch_has_seen_is_named_again():
    loss, scores = nn.HuberLoss(), torch.rand(2, 3)
    for _ in range(2):
        assert [row["name"] for row in patched(lambda: loss(scores, scores))[1].rows] == ["HuberLoss (torch)"]


def test_what_ran_only_stock_code_is_named_and_not_listed_as_replaced():
    def program():
        model = nn.PReLU()
        optimizers = [kind(model.parameters(), 0.1) for kind in (torch.optim.RMSprop, torch.optim.SGD)]
        for batch in torch.utils.data.DataLoader(torch.utils.data.Subset(Slices(), [0])):
            (nn.HuberLoss()(model(batch), batch) + WrappedLoss()(batch, batch)).backward()
        for optimizer in optimizers:
            optimizer.step()

    report = patched(program)[1]
    replaced, stock = report.text.split("\ntime: ")[0].split("not replaced:")
    assert report.replaced == {"DiceLoss": 1, "SGD": 1}
    names = [row["name"] for row in report.rows if not row["calls"]]
    assert names == ["PReLU", "HuberLoss (torch)", "RMSprop (torch)", "Slices (tests)"]
    assert all(name in stock and name not in replaced for name in names)


def test_a_network_that_autocast_leaves_to_torch_is_not_listed_as_replaced():
    def program():
        with torch.autocast("cpu"):
            nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))(torch.rand(512, 512))

    report = patched(program)[1]
    assert report.text.startswith("fastcore replaced nothing\nnot replaced:")
    assert "linear layers left to torch" in report.text


def finding_within(function, program, is_loading=False):
    """What the stack says when the program first calls a function of that name."""
    found = []

    def look(frame, event, _):
        if event == "call" and frame.f_code.co_name == function and not found:
            found.append(explain(frame, is_loading))

    patch.install()
    sys.setprofile(look)
    try:
        program()
    finally:
        sys.setprofile(None)
    return found[0]


def step(kind):
    (weight := nn.Parameter(torch.ones(2))).grad = torch.ones(2)
    kind([weight], 0.1).step()


def load(*transforms):
    dataset = monai.data.Dataset([torch.rand(1, 8, 8)], monai.transforms.Compose(transforms))
    return list(monai.data.DataLoader(dataset))


@pytest.mark.parametrize(
    ("function", "program", "account", "subject"),
    [
        ("_find_spec", lambda: monai.utils.optional_import("no_such_module"), "imports", ""),
        ("_save", lambda: torch.save({}, io.BytesIO()), "checkpoints", "saving checkpoints"),
        ("kaiming_uniform_", lambda: nn.Conv2d(1, 1, 1), "building networks", "building networks"),
        ("huber_loss", lambda: nn.HuberLoss()(torch.ones(1), torch.ones(1)), "losses", "stock losses"),
        ("rmsprop", lambda: step(torch.optim.RMSprop), "optimizers", "stock optimizers"),
        ("take_step", lambda: step(torch.optim.SGD), "fastcore", ""),
        ("ensure_tuple_rep", lambda: monai.utils.ensure_tuple_rep(1, 2), "your code", "<lambda> in test_report.py"),
        ("shift_fourier", lambda: load(monai.transforms.Flip(0), monai.transforms.GibbsNoise()), "monai", "monai"),
    ],
)
def test_a_stack_is_explained(function, program, account, subject):
    assert finding_within(function, program)[:2] == (account, subject)


def test_the_users_data_set_answers_for_its_loading():
    finding = finding_within("__getitem__", lambda: list(torch.utils.data.DataLoader(Slices())), is_loading=True)
    assert finding.subject.endswith("__getitem__ in test_report.py")


def test_other_is_split_and_what_is_left_is_ranked():
    shares = [
        (None, Finding("imports"), 12.0),
        (None, Finding("optimizers", "stock optimizers", "Novograd"), 0.5),
        (None, None, 0.25),
        ("loaders", Finding("imports"), 1.0),
        ("loaders", Finding("torchio", "torchio", "OneHot"), 1.0),
        ("loaders", Finding("torchio", "torchio", "RandomAffine"), 2.0),
        (("losses", "DiceLoss", "float64 masks"), None, 1.0),
        (("models", "Tiny", "its layers are small, so torch's are faster"), None, 4.0),
    ]
    report = make_report(Log(), shares, NO_OPTIONS, False)
    assert report.seconds == {"imports": 13, "models": 4, "loaders": 3, "losses": 1, "optimizers": 0.5, "other": 0.25}
    assert [line.partition(" -> load")[0] for line in report.text.splitlines()[2:]] == [
        "left, by time:",
        "  3.0 s  torchio (RandomAffine 2.0, OneHot 1.0)",
        "  1.0 s  DiceLoss: float64 masks -> use float32",
        "  0.5 s  stock optimizers (Novograd 0.5)",
    ]


def test_reasons_that_need_no_action_give_way_and_verbose_lists_all():
    entry = (log := Log()).entry("models", "UNet")
    entry.calls, entry.comparisons, entry.difference = 1, 1, Difference(math.inf, math.inf)
    entry.notes = ["torch's matrix product is as fast on this CPU", *(f"why {n}" for n in range(9)), "it has hooks"]
    short, long = (make_report(log, [], NO_OPTIONS, verbose) for verbose in (False, True))
    assert "it has hooks -> remove" in short.text.splitlines()[2]
    assert ("as fast" in short.text, "and 5 more, which --verbose lists" in short.text) == (False, True)
    assert all(note in long.text for note in entry.notes)
    stored = json.loads(short.to_json())
    assert (stored["fallbacks"], stored["differences"]) == ({"UNet": entry.notes}, {"UNet": None})


@pytest.mark.parametrize(("calls", "speedup", "shown"), [(1, 0.5, " cold 0.5x  "), (3, 4, "calls  4.0x  ")])
def test_a_speedup_leaves_out_the_cold_call(calls, speedup, shown, monkeypatch):
    readings = iter([0, 100, 0, 50, *[0, 1, 0, 4] * 2])
    monkeypatch.setattr(_replacement, "working_seconds", lambda: next(readings))
    discrete = monai.transforms.AsDiscrete(argmax=True)
    report = patched(lambda: [discrete(torch.rand(3, 64, 64)) for _ in range(calls)], check=True)[1]
    assert [row["speedup"] for row in report.rows] == [speedup]
    assert shown in report.text


def test_a_checks_copying_is_not_timed(monkeypatch):
    now = [0]
    monkeypatch.setattr(compare, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(compare, "map_leaves", lambda *_: now.insert(0, 64))
    monkeypatch.setattr(compare._copying, "seconds", 0.0)
    compare.copies([])
    assert (now[0], compare.working_seconds()) == (64, 0)


def test_the_sampler_is_hidden_takes_no_signal_and_ends():
    before = threading.enumerate(), signal.pthread_sigmask(signal.SIG_BLOCK, []), gc.isenabled()
    patch.install()
    timeline, sampled, masks = _install._latest.timeline, threading.Event(), []
    timeline._sample = lambda _: (masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, [])), sampled.set())
    assert sampled.wait(30)
    assert threading.enumerate() == before[0]
    assert {signal.SIGINT, signal.SIGTERM, signal.SIGALRM} <= masks[0]
    patch.uninstall()
    assert (timeline._samplers, signal.pthread_sigmask(signal.SIG_BLOCK, []), gc.isenabled()) == ([], *before[1:])
    assert patch.report().seconds == patch.report().seconds
