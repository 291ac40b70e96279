"""The objects in `pickles_*.zip`: how each was built and used before it was pickled, and how it is used afterwards.

A builder takes FASTCORE or STOCK, so that the test can take torch's or MONAI's class through the same history.

To pin a release, check it out beside this tree, build it, and run this from its root:
`PYTHONPATH=. python ../THIS_TREE/tests/formats/pickled.py VERSION`. An archive that exists is never written again.
It leaves out a pickle that has the same classes and attributes in an earlier archive.
"""

import functools
import itertools
import math
import operator
import os
import pickle
import pickletools
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import monai
import monai.handlers
import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor
from torch.utils.data import DistributedSampler

import fastcore.transforms
from fastcore import backend, data, handlers, inferers, losses, metrics, nn, optim, patch, training

FASTCORE, STOCK = True, False
KEYS = ("image", "label")


# Optimizers and schedules

OPTIMIZERS = {
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "nesterov": True},
}


def cosine_factor(epoch):
    return 0.1 + 0.9 * (1 + math.cos(math.pi * epoch / 9)) / 2


SCHEDULES = {
    "CosineAnnealingLR": ((9, 0.01), torch.optim.lr_scheduler.CosineAnnealingLR),
    "CosineAnnealingWarmRestarts": ((2, 2, 0.01), torch.optim.lr_scheduler.CosineAnnealingWarmRestarts),
    "WarmupCosineSchedule": ((2, 9), monai.optimizers.WarmupCosineSchedule),
    "CosineLR": ((9, 0.1), lambda optimizer, *_: torch.optim.lr_scheduler.LambdaLR(optimizer, cosine_factor)),
}


def train(optimizer, scheduler):
    """Takes three steps, and returns the parameters and the rates."""
    params = [group["params"][0] for group in optimizer.param_groups]
    for _ in range(3):
        for param in params:
            param.grad = param.detach().cos()
        if not isinstance(optimizer, (optim.Adam, optim.SGD)):
            torch.nn.utils.clip_grad_norm_(params, 2.0)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return params, [float(group["lr"]) for group in optimizer.param_groups]


def trained(name, schedule, fused, ours):
    dtype = torch.float32 if ours else torch.float64
    groups = [{"params": [torch.linspace(-1, 1, 5, dtype=dtype, requires_grad=True)], "lr": lr} for lr in (0.1, 0.05)]
    options = OPTIMIZERS[name] | ({"max_grad_norm": 2.0} if ours else {})
    optimizer, scheduler = getattr(optim if ours else torch.optim, name)(groups, **options), None
    if schedule:
        arguments, stock = SCHEDULES[schedule]
        kind = functools.partial(getattr(optim.lr_scheduler, schedule), fused=fused) if ours else stock
        scheduler = kind(optimizer, *arguments)
    train(optimizer, scheduler)
    return optimizer, scheduler


TRAINED = {name: functools.partial(trained, name, None, False) for name in OPTIMIZERS}
TRAINED |= {
    f"{name}-{schedule}-{'fused' if fused else 'unfused'}": functools.partial(trained, name, schedule, fused)
    for name, (schedule, fused) in zip(itertools.cycle(OPTIMIZERS), itertools.product(SCHEDULES, (True, False)))
}


def awaiting_its_scheduler():
    """An optimizer that has loaded a fused schedule's state, for a scheduler that is not built yet."""
    saved, _ = trained("SGD", "CosineAnnealingLR", True, FASTCORE)
    optimizer = optim.SGD([{"params": group["params"]} for group in saved.param_groups], max_grad_norm=2.0)
    optimizer.load_state_dict(saved.state_dict())
    return optimizer


# Losses and metrics

LOSSES = {
    "DiceLoss": {"sigmoid": True, "weight": [1.0, 2.0, 3.0]},
    "DiceCELoss": {"softmax": True, "weight": torch.tensor([1.0, 2.0, 3.0]), "lambda_ce": 0.5},
    "DiceFocalLoss": {"sigmoid": True, "gamma": 1.5, "batch": True},
    "TverskyLoss": {"softmax": True, "alpha": 0.3, "beta": 0.7},
    "DiceBceMultilabelLoss": {"w_dice": 0.3, "w_bce": 0.7, "weight": torch.tensor([1.0, 2.0, 3.0])},
}


def prediction(seed):
    """Logits and one-hot labels."""
    rng = np.random.RandomState(seed)
    labels = torch.from_numpy(rng.randint(3, size=(2, 1, 6, 7)))
    return torch.from_numpy(rng.randn(2, 3, 6, 7)).float(), torch.zeros(2, 3, 6, 7).scatter_(1, labels, 1)


def loss(name, ours):
    if name == "DiceBceMultilabelLoss" and not ours:
        dice = monai.losses.DiceLoss(
            sigmoid=True, squared_pred=True, smooth_nr=0.01, smooth_dr=0.01, batch=True, weight=LOSSES[name]["weight"]
        )
        return lambda x, y: 0.3 * dice(x, y) + 0.7 * torch.nn.functional.binary_cross_entropy_with_logits(x, y)
    criterion = getattr(losses if ours else monai.losses, name)(**LOSSES[name])
    criterion(*prediction(0))
    return criterion


def score(metric, seed):
    logits, labels = prediction(seed)
    metric(logits if getattr(metric, "from_logits", False) else (logits > 0).float(), labels)
    return metric.aggregate()


def metric(from_logits, ours):
    options = {"include_background": False, "reduction": "mean_batch"}
    made = metrics.DiceMetric(**options, from_logits=from_logits) if ours else monai.metrics.DiceMetric(**options)
    score(made, 0)
    return made


METRICS = {
    "DiceMetric": functools.partial(metric, False),
    "DiceMetric-from-logits": functools.partial(metric, "sigmoid"),
}

OTHER_METRICS = {
    "MeanIoU": {"ignore_empty": False},
    "HausdorffDistanceMetric": {"percentile": 90, "directed": True},
    "SurfaceDistanceMetric": {"symmetric": True},
    "SurfaceDiceMetric": {"class_thresholds": [0.5, 1.0]},
}


def other_metric(name, ours):
    options = OTHER_METRICS[name] | {"reduction": "mean_batch"} | ({"num_classes": 3} if ours else {})
    made = getattr(metrics if ours else monai.metrics, name)(**options)
    score(made, 0)
    return made


METRICS |= {name: functools.partial(other_metric, name) for name in OTHER_METRICS}


def update(handler, seed):
    logits, labels = prediction(seed)
    handler.update(((logits > 0).float(), labels))
    return handler


def handler(name, ours):
    made = getattr(handlers if ours else monai.handlers, name)(output_transform=tuple, save_details=False)
    return update(made, 0)


HANDLERS = {name: functools.partial(handler, name) for name in ("MeanDice", "HausdorffDistance", "SurfaceDistance")}


# Caches and loaders


def cases(numpy=False):
    """Large enough to be narrowed. Class 1 is common and class 2 is rare, and a cache looks them up differently."""
    made = []
    for index in range(4):
        image = (np.arange(11 * 10 * 12, dtype=np.float32).reshape(1, 11, 10, 12) + index) % 300
        label = np.zeros_like(image)
        label[:, index : index + 5], label[:, 10, 3:5, 4:7] = 1, 2
        arrays = {"image": image / 7 if index == 3 else image, "label": label}
        affine = torch.diag(torch.tensor([2.0, 3.0, 4.0, 1.0]))
        made.append(arrays if numpy else {key: MetaTensor(array, affine) for key, array in arrays.items()})
    return made


def pipeline(crop="pos-neg", *more):
    crop = {
        "pos-neg": lambda: transforms.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=2, image_key="image"),
        "classes": lambda: transforms.RandCropByLabelClassesd(KEYS, "label", 4, num_classes=3, num_samples=2),
        "few": lambda: transforms.RandCropByLabelClassesd(KEYS, "label", 4, num_classes=3, max_samples_per_class=9),
    }[crop]()
    steps = [transforms.Identityd(KEYS), crop, transforms.RandFlipd(KEYS, 0.5, 1), *more]
    return transforms.Compose(steps).set_random_state(3)


def loader(kind, ours, dataset, **options):
    torch.manual_seed(0)  # MONAI's loaders seed the transforms from torch when they are built
    return getattr(data if ours else monai.data, kind)(dataset, **options)


def epoch(loader, seed):
    torch.manual_seed(seed)
    return list(loader)


def cache(ours, crop="pos-neg", numpy=False, items=None, more=(), **options):
    kind = (data if ours else monai.data).CacheDataset
    return kind(items or cases(numpy), pipeline(crop, *more), progress=False, **options)


def served(dataset, ours):
    epoch(loader("DataLoader", ours, dataset, batch_size=2), 1)
    return dataset


def cache_of_its_own_arrays(ours, crop):
    """Its cached transform makes new arrays, so that it keeps an index of their voxels and not the caller's arrays."""
    steps = [transforms.CastToTyped(KEYS, torch.float64), transforms.CastToTyped(KEYS, torch.float32)]
    compose = transforms.Compose([*steps, *pipeline(crop).transforms[1:]]).set_random_state(3)
    return served((data if ours else monai.data).CacheDataset(cases(), compose, progress=False), ours)


def persistent(ours):
    """Its folder is relative to the working directory."""
    if not ours:
        return served(monai.data.Dataset(cases(), pipeline()), ours)
    return served(data.PersistentDataset(cases(), pipeline(), "entries"), ours)


DATASETS = {
    "CacheDataset-pos-neg": lambda ours: served(cache(ours), ours),
    "CacheDataset-classes": lambda ours: served(cache(ours, "classes"), ours),
    "CacheDataset-numpy": lambda ours: served(cache(ours, "classes", numpy=True), ours),
    "CacheDataset-partial": lambda ours: served(cache(ours, "few", cache_rate=0.5), ours),
    "CacheDataset-runtime": lambda ours: served(cache(ours, runtime_cache=True), ours),
    "CacheDataset-hashed": lambda ours: served(cache(ours, numpy=True, hash_as_key=True), ours),
    "CacheDataset-own-pos-neg": lambda ours: cache_of_its_own_arrays(ours, "pos-neg"),
    "CacheDataset-own-classes": lambda ours: cache_of_its_own_arrays(ours, "classes"),
    "PersistentDataset": persistent,
}


def used(loader):
    epoch(loader, 1)
    return loader


def distributed_loader(ours):
    dataset = cache(ours, more=[transforms.Lambdad("image", operator.neg)])
    return used(loader("DataLoader", ours, dataset, sampler=DistributedSampler(dataset, 2, 1)))


def sharded_loader(ours):
    dataset = cache(ours, "classes", items=data.shard(cases(), rank=1, world_size=2) if ours else cases()[1::2])
    return used(loader("ThreadDataLoader", ours, dataset, batch_size=2, shuffle=True))


def validation_loader(ours):
    dataset = cache(ours)
    sampler = data.ValidationSampler(dataset, rank=0, world_size=3) if ours else [0, 3]
    return used((data.DataLoaderX if ours else torch.utils.data.DataLoader)(dataset, sampler=sampler))


def worker_loader(ours):
    return used(loader("DataLoader", ours, cache(ours), num_workers=1, batch_size=2, shuffle=True))


LOADERS = {
    "DataLoader-distributed": distributed_loader,
    "DataLoader-workers": worker_loader,
    "ThreadDataLoader-shard": sharded_loader,
    "DataLoaderX-validation": validation_loader,
}


def shuffling_loader(ours):
    return loader("DataLoader", ours, cache(ours), shuffle=True)


def resuming_loader():
    """It has loaded the state of an epoch's first batch, and has not yet carried on."""
    first, second = shuffling_loader(FASTCORE), shuffling_loader(FASTCORE)
    torch.manual_seed(1)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    return second


def loader_mid_epoch(ours):
    made = shuffling_loader(ours)
    torch.manual_seed(1)
    UNFINISHED.append(batches := iter(made))
    next(batches)
    return made


UNFINISHED = []  # keeps those epochs open
LOADERS["DataLoader-mid-epoch"] = loader_mid_epoch


# Transforms, inferers and networks


def segmentation(channels=1):
    values = torch.from_numpy(np.random.RandomState(0).randint(3, size=(channels, 12, 13))).float()
    values[:, 3:8, 3:8], values[:, 5, 5] = 1, 0
    return MetaTensor(values, torch.diag(torch.tensor([2.0, 3.0, 1.0])))


POST_PROCESSING = {  # the options, and the channels of the input
    "Activations": ({"softmax": True}, 3),
    "AsDiscrete": ({"argmax": True, "to_onehot": 3, "dtype": torch.uint8}, 3),
    "FillHoles": ({"applied_labels": [1], "connectivity": 1}, 1),
    "KeepLargestConnectedComponent": ({"applied_labels": [1, 2], "connectivity": 1}, 1),
    "RemoveSmallObjects": ({"min_size": 3, "independent_channels": False}, 1),
}


def post_process(name, transform):
    image = segmentation(POST_PROCESSING[name][1])
    return transform({"pred": image})["pred"] if hasattr(transform, "keys") else transform(image)


def post_processing(name, suffix, ours):
    kind = getattr(fastcore.transforms if ours else transforms, name + suffix)
    made = kind(*["pred"] * len(suffix), **POST_PROCESSING[name][0])
    post_process(name, made)
    return made


TRANSFORMS = {
    name + suffix: functools.partial(post_processing, name, suffix) for name in POST_PROCESSING for suffix in ("", "d")
}


def augmentation(ours):
    """It has met a sample that fits its rules, and one that does not. It comes with a sample, and with its inverse."""
    kinds = fastcore.transforms if ours else transforms
    steps = [kinds.NormalizeIntensityd("image"), kinds.RandSpatialCropd(KEYS, 6), kinds.RandFlipd(KEYS, 0.9, 1)]
    compose = kinds.Compose(steps).set_random_state(3)
    compose({key: value.to(torch.complex64) if key == "label" else value for key, value in cases()[0].items()})
    invert = kinds.Invertd("label", compose, "image")
    invert(compose(cases()[1]))
    compose.set_random_state(4)  # MONAI seeds the transforms at random when it inverts them
    return compose, invert, compose(cases()[2])


def network(ours):
    torch.manual_seed(0)
    made = monai.networks.nets.UNet(3, 1, 2, (4, 4), (2,), num_res_units=1, norm="batch")
    if ours:
        nn.accelerate(made)
    made(volume()).sum().backward()
    return made


def volume():
    return torch.linspace(0, 99, 32**3).sin().view(1, 1, 32, 32, 32)


def inferer(ours):
    kind = (inferers if ours else monai.inferers).SlidingWindowInferer
    made = kind((8, 32, 32), 2, 0.5, "gaussian", cache_roi_weight_map=True)
    made(volume(), torch.cos)
    return made


def stock_objects():
    """Each has been used, under the patch if that is installed."""
    return {
        "loader": used(shuffling_loader(STOCK)),
        "cache": cache_of_its_own_arrays(STOCK, "classes"),
        "augmentation": augmentation(STOCK),
        "network": network(STOCK),
        "optimizer": trained("AdamW", "CosineAnnealingLR", False, STOCK),
        "loss": loss("DiceCELoss", STOCK),
        "metric": metric(False, STOCK),
    }


def under_the_patch(action):
    patch.install(check=True, quiet=True)
    try:
        return action()
    finally:
        patch.uninstall()


def patch_report():
    loss("DiceLoss", STOCK)
    transforms.Activations(other=torch.tanh)(segmentation())
    return patch.report()


# The rest


def trainer():
    made = training.TrainerDataLoadingMixin()
    vars(made).update(use_ddp=False, use_ddp2=False, proc_rank=0, shown_warnings=set(), val_check_interval=1.0)
    made.determine_data_use_amount(0.5, 1.0, 1.0, 0.0)
    made.get_dataloaders(SimpleNamespace(train_dataloader=functools.partial(range, 10)))
    return made


def unknown_name_error():
    try:
        optim.OPTIMIZER_REGISTRY.get("Adamm")
    except KeyError as error:
        return error


OTHERS = {
    "SGD-awaiting-its-scheduler": awaiting_its_scheduler,
    "DataLoader-resuming": resuming_loader,
    "TrainerDataLoadingMixin": trainer,
    "registries": lambda: (optim.OPTIMIZER_REGISTRY, optim.LR_SCHEDULER_REGISTRY),
    "CacheInfo": lambda: cache(FASTCORE).cache_info(),
    "loader-explanation": lambda: distributed_loader(FASTCORE).explain(),
    "backend-explanation": backend.explain,
    "Compose": lambda: augmentation(FASTCORE),
    "Compose-explanation": lambda: augmentation(FASTCORE)[0].explain(),
    "SlidingWindowInferer": lambda: inferer(FASTCORE),
    "accelerated-network": lambda: network(FASTCORE),
    "network-explanation": lambda: nn.explain(network(FASTCORE), volume()),
    "handlers-with-defaults": lambda: [getattr(handlers, name)() for name in HANDLERS],
    "stock-objects-under-the-patch": lambda: under_the_patch(lambda: pickle.dumps(stock_objects(), protocol=4)),
    "patch-report": lambda: under_the_patch(patch_report),
    "errors": lambda: [
        backend.BackendError("a message"),
        backend.BackendWarning("a message"),
        training.MisconfigurationException("a message"),
        unknown_name_error(),
    ],
}


def archives():
    """{version: its archive}"""
    paths = sorted(Path(__file__).resolve().parent.glob("pickles_*.zip"))
    return {path.stem.removeprefix("pickles_"): zipfile.Path(path) for path in paths}


def form(pickled):
    """The names of the classes and attributes in a pickle, among its other strings."""
    return {value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str) and not value.isdigit()}


def write_archive(version):
    compared = TRAINED | {name: functools.partial(loss, name) for name in LOSSES} | METRICS | DATASETS | LOADERS
    compared |= HANDLERS | TRANSFORMS
    builders = {name: functools.partial(build, FASTCORE) for name, build in compared.items()} | OTHERS
    path = Path(__file__).resolve().with_name(f"pickles_{version}.zip")
    earlier = [(each.stem, form(each.read_bytes())) for archive in archives().values() for each in archive.iterdir()]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        built = {name: build() for name, build in builders.items()}
        pickles = {
            name: each if type(each) is bytes else pickle.dumps(each, protocol=4) for name, each in built.items()
        }
    with zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
        for name, pickled in pickles.items():
            if (name, form(pickled)) not in earlier:
                archive.writestr(f"{name}.pickle", pickled)


if __name__ == "__main__":
    write_archive(sys.argv[1])
