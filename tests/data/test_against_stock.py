"""Drives fastcore's loaders and the stock ones through the same random sequence of user actions.

Every batch, sample and random number must be equal. The preconditions leave out only the differences that
docs/migration.md lists, and what is a race with either loader.
"""

import random
import time
import weakref
from contextlib import contextmanager

import monai.data
import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from monai import transforms

import fastcore.data
from fastcore.data._loading import prefetch
from tests.data.test_resume import seed, stored

BUFFERS = weakref.WeakSet()
END = "the end of the pass"


@pytest.fixture(autouse=True)
def known_buffers(monkeypatch):
    def recording(init):
        def record(self, *args, **options):
            init(self, *args, **options)
            BUFFERS.add(self)

        return record

    for kind in (monai.data.ThreadBuffer, prefetch._Producer):
        monkeypatch.setattr(kind, "__init__", recording(kind.__init__))


def is_idle(buffer):
    if isinstance(buffer, prefetch._Producer):
        return not (buffer.thread and buffer.thread.is_alive()) or buffer.made >= buffer.limit
    return not (buffer.gen_thread and buffer.gen_thread.is_alive()) or bool(buffer.buffer.not_full._waiters)


def let_threads_catch_up():
    """As during a training step, which takes longer than a batch."""
    deadline = time.monotonic() + 60
    while not all(map(is_idle, list(BUFFERS))):
        assert time.monotonic() < deadline
        time.sleep(0.0005)


class StockDataLoaderX(torch.utils.data.DataLoader):
    def __init__(self, dataset, max_prefetch, **options):
        super().__init__(dataset, **options)
        self.max_prefetch = max_prefetch

    def __iter__(self):
        return iter(monai.data.ThreadBuffer(src=super().__iter__(), buffer_size=self.max_prefetch, timeout=0.001))


def add_global_noise(image):
    return image + np.random.rand() if np.random.rand() < 0.3 else image


class Script:
    """A user's program, with global generators of its own. `module` is monai.data or fastcore.data."""

    def __init__(self, module, setup, number=0):
        self.ours, self.setup, self.batches, self.preview = module is fastcore.data, setup, None, None
        seed(number)
        steps = [transforms.RandSpatialCropd("x", 3), transforms.RandFlipd("x", 0.5)]
        steps += [transforms.OneOf([transforms.RandShiftIntensityd("x", 1.0, prob=p) for p in (0.5, 1)])]
        steps += [transforms.Lambdad("x", add_global_noise)] * setup["global noise"]
        items = [{"x": torch.arange(36.0).view(1, 6, 6) + 100 * case} for case in range(7)]
        self.dataset = module.CacheDataset(items, transforms.Compose(steps).set_random_state(number), progress=False)
        options = {"batch_size": setup["batch size"], "shuffle": setup["shuffle"], "drop_last": setup["drop last"]}
        options |= {"generator": torch.Generator().manual_seed(number)} if setup["own generator"] else {}
        options |= setup["options"] | ({} if self.ours else setup["stock options"])
        self.loader = getattr(module, setup["kind"], StockDataLoaderX)(self.dataset, **options)
        self.other = module.ThreadDataLoader(self.dataset, buffer_timeout=0.001)
        self.states = torch.get_rng_state(), np.random.get_state(), random.getstate()

    @contextmanager
    def running(self):
        torch.set_rng_state(self.states[0]), np.random.set_state(self.states[1]), random.setstate(self.states[2])
        yield
        let_threads_catch_up()
        self.states = torch.get_rng_state(), np.random.get_state(), random.getstate()

    def step(self):
        if self.batches is None:
            self.batches = iter(self.loader)
        batch = next(self.batches, END)
        if batch is END:
            self.batches = None
            return END
        return batch["x"].tolist(), torch.rand(()).item()  # dropout

    def leave(self):
        if not self.ours:  # fastcore's loaders must do without
            let_threads_catch_up()
        self.batches = None


def setups(ways):
    flags = dict.fromkeys(("shuffle", "drop last", "own generator", "global noise"), st.booleans())
    common = st.fixed_dictionaries({"batch size": st.integers(1, 3), **flags})
    return st.builds(lambda way, rest: rest | way, st.sampled_from(ways), common)


def way(kind, stock=None, fixed=None, **options):
    return {"kind": kind, "options": options, "stock options": stock or {}, **(fixed or {})}


QUICK = {"buffer_timeout": 0.001}
IN_PROCESS = [
    way("DataLoader"),
    way("ThreadDataLoader", **QUICK),
    way("ThreadDataLoader", buffer_size=3, repeats=2, **QUICK),
    way("DataLoaderX", max_prefetch=2),
]
# MONAI's worker threads share their transforms, and race. fastcore's are to equal its worker processes.
AS_PROCESSES = {"stock": {"use_thread_workers": False}, "fixed": {"global noise": False}}
WORKERS = [
    way("DataLoader", num_workers=2),
    way("DataLoader", num_workers=2, persistent_workers=True),
    way("ThreadDataLoader", num_workers=1, **QUICK),
    way("ThreadDataLoader", num_workers=2, use_thread_workers=True, **AS_PROCESSES, **QUICK),
]


class Training(RuleBasedStateMachine):
    scripts = ()

    def start(self, setup):
        self.setup, self.scripts = setup, [Script(module, setup) for module in (monai.data, fastcore.data)]
        self.persistent = setup["options"].get("persistent_workers")
        self.prefetches = setup["kind"] != "DataLoader" and not setup["options"].get("num_workers")
        self.left_early = self.raced = False

    def both(self, action):
        results = []
        for script in self.scripts:
            with script.running():
                results.append(action(script))
        np.testing.assert_equal(*results)
        return results[0]

    def beside_the_loader(self, action):
        """An action that uses the data set's generators, which a running prefetch thread is using too."""
        self.raced |= self.prefetches and self.scripts[0].batches is not None
        self.both(action)

    @rule(count=st.integers(1, 4))
    def train_some_steps(self, count):
        for _ in range(count):
            self.left_early = False
            if self.both(Script.step) == END:
                self.raced = False

    @rule()
    def finish_the_epoch(self):
        while self.both(Script.step) != END:
            continue
        self.left_early = self.raced = False

    @precondition(lambda self: not self.persistent)
    @rule()
    def break_out_after_a_step(self):
        self.left_early, self.raced = self.both(lambda script: (script.step(), script.leave())[0]) != END, False

    @rule(keep=st.booleans())
    def preview(self, keep):
        def look(script):
            script.preview = None
            script.preview = iter(script.other)
            batch = next(script.preview)
            if keep or not script.ours:
                let_threads_catch_up()
            script.preview = script.preview if keep else None
            return batch["x"].tolist()

        self.beside_the_loader(look)

    @rule()
    def drop_the_preview(self):
        self.both(lambda script: setattr(script, "preview", None))

    @rule(index=st.integers(0, 6))
    def index_the_data_set(self, index):
        self.beside_the_loader(lambda script: script.dataset[index]["x"].tolist())

    @rule(number=st.integers(0, 3))
    def seed_the_transforms(self, number):
        self.beside_the_loader(lambda script: script.dataset.transform.set_random_state(number).R.get_state())

    @rule(number=st.integers(0, 3))
    def seed_the_global_generators(self, number):
        self.beside_the_loader(lambda script: seed(number))

    @rule(probability=st.sampled_from([0.0, 0.5, 1.0]))
    def change_a_transform_between_epochs(self, probability):
        if self.scripts[0].batches is None and not self.persistent:
            self.both(lambda script: setattr(script.dataset.transform.transforms[1], "prob", probability))

    # A state that is saved after a `break` resumes the pass that was left, which the stock script cannot do.
    @precondition(lambda self: not self.left_early and not self.raced)
    @rule(number=st.integers(5, 9))
    def save_and_resume_in_a_new_script(self, number):
        old = self.scripts[1]
        with old.running():
            state = stored(old.loader.state_dict())
        old.batches = old.preview = None
        new = self.scripts[1] = Script(fastcore.data, self.setup, number)
        new.dataset.transform.transforms[1].prob = old.dataset.transform.transforms[1].prob
        with new.running():
            new.loader.load_state_dict(state)
        if self.scripts[0].batches is not None:  # the rest of the state is restored with the first batch
            self.train_some_steps(1)

    def teardown(self):
        try:
            if self.scripts:
                self.both(lambda _: (torch.rand(()).item(), np.random.rand(), random.random()))
        finally:
            for script in self.scripts:
                script.batches = script.preview = script.loader = None


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("ways", "examples"), [(IN_PROCESS, 40), (WORKERS, 6)], ids=["in process", "workers"])
def test_any_sequence_of_actions_gives_the_stock_batches(ways, examples):
    class Machine(Training):
        @initialize(setup=setups(ways))
        def build(self, setup):
            self.start(setup)

    # Shrinking would take minutes, and a sequence of twelve steps can be read as it is.
    options = settings(max_examples=examples, stateful_step_count=12, phases=[Phase.generate])
    run_state_machine_as_test(Machine, settings=options)
