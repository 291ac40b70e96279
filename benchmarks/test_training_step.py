"""A whole step of a 3D UNet, from a filled cache to updated weights, split by phase.

Batches are made on the training thread, so that each phase has both cores and the phases add up. On a GPU
the phases come from steps of their own, which wait for it after each phase. The whole step is timed without that.
"""

import functools
import time

import monai.losses
import torch
from monai.networks.nets import UNet

import fastcore.losses
from benchmarks.test_augment import batches, patches, scans
from fastcore import optim
from fastcore.nn import accelerate

TITLE = "A training step"
CASES = {"UNet step": (48, (160, 160, 128), 3)}  # patch, volumes' shape, classes
CONTENDERS = ["fastcore", "MONAI", "MONAI tuned", "floor"]
ROUNDS = 2  # steps per turn. The contenders differ by less than the machine's speed drifts, so turns are short
LAYERS = (16, 32, 64, 128, 256), (2, 2, 2, 2)  # channels and strides
TINY_LAYERS, TINY_CASE = ((2, 4), (2,)), (8, (12, 12, 12), 3)
PHASES = ("data", "model", "loss", "optimizer")


def network(classes, device, tiny):
    torch.manual_seed(0)
    return UNet(3, 1, classes, *TINY_LAYERS if tiny else LAYERS, num_res_units=2).to(device)


def trainer(name, items, side, model):
    ours, tuned = name == "fastcore", name == "MONAI tuned"
    model = accelerate(model) if ours else model
    next_batch = batches(name, items, patches, side, 1)
    criterion = (fastcore.losses if ours else monai.losses).DiceCELoss(softmax=True, to_onehot_y=True)
    criterion = torch.compile(criterion, dynamic=False) if tuned else criterion
    optimizer = (optim if ours else torch.optim).Adam(model.parameters(), **{"fused": True} if ours or tuned else {})
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000, fused=ours)

    def step(wait=lambda: None):
        def clock():
            wait()
            return time.perf_counter()

        start, batch, loaded = clock(), next_batch(), clock()
        output, predicted = model(batch["image"]), clock()
        loss = criterion(output, batch["label"])
        gradient, scored = torch.autograd.grad(loss, output), clock()
        output.backward(gradient)
        returned = clock()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        spans = loaded - start, predicted - loaded + returned - scored, scored - predicted, clock() - returned
        step.phases.append(dict(zip(PHASES, spans, strict=True)))
        return loss.detach().as_subclass(torch.Tensor)

    step.phases = []
    return step


def model_alone(model, side, classes, device):
    image = torch.rand(4, 1, *[side] * 3, device=device)
    gradient = torch.rand(4, classes, *[side] * 3, device=device)
    return lambda: (model(image).backward(gradient), model.zero_grad())


@functools.lru_cache(maxsize=1)
def contenders(case, device, tiny):
    side, shape, classes = TINY_CASE if tiny else CASES[case]
    torch.compiler.reset()
    items = scans(shape, 1, device)
    runs = {name: trainer(name, items, side, network(classes, device, tiny)) for name in CONTENDERS[:-1]}
    losses = [torch.stack([run(), run()]) for run in runs.values()]
    for other in losses[1:]:
        torch.testing.assert_close(other, losses[0], rtol=1e-3, atol=0)
    return runs | {"floor": model_alone(accelerate(network(classes, device, tiny)), side, classes, device)}


def test_training_step(race, record, entry, pytestconfig):
    case, device, contender = entry
    run = contenders(case, device, pytestconfig.getoption("--tiny"))[contender]
    race(run, ROUNDS)
    if device == "cuda" and contender != "floor":
        for _ in range(ROUNDS):
            run(torch.cuda.synchronize)
    if steps := getattr(run, "phases", [])[-ROUNDS:]:
        record([sum(step.values()) - step["model"] for step in steps], ", outside the model")
        for phase in PHASES:
            record([step[phase] for step in steps], f": {phase}")
