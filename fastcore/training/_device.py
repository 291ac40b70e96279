"""Chooses the device, and times work on it."""

from __future__ import annotations

import logging
import re
import time

import torch

from fastcore._distributed import in_group


def select_device(
    logger: logging.Logger | None = None, device: str | int | torch.device | None = "", batch_size: int | None = None
) -> torch.device:
    """Choose the device to train on, and log it.

    ``CUDA_VISIBLE_DEVICES`` never changes, so with several GPUs give ``DataParallel`` its ``device_ids``.

    Args:
        logger: where to log the choice. By default, the logger ``fastcore.training``.
        device: ``""`` (a GPU if there is one), ``"cpu"``, ``"cuda"``, ``"cuda:1"``, ``"1"`` or ``"0,1"``. Numbers
            index the visible GPUs, and the first one listed becomes the current device.
        batch_size: if given, it must be a multiple of the number of GPUs.

    Returns:
        The CPU, or the current GPU.

    Raises:
        ValueError: a GPU is absent, or ``batch_size`` does not divide among the GPUs.

    Example:
        >>> from fastcore.training import select_device
        >>> select_device(device="cpu")
        device(type='cpu')
    """
    wanted = "" if device is None else "".join(str(device).lower().split())
    if not re.fullmatch(r"|cpu|cuda|(cuda:)?\d+(,(cuda:)?\d+)*,?", wanted):
        raise ValueError(f"device is {device!r}; expected '', 'cpu', 'cuda', 'cuda:1', or GPU numbers such as '0,1'")
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    named = [int(number) for number in re.findall(r"\d+", wanted)]
    if wanted not in ("", "cpu") and max(named, default=0) >= count:
        raise ValueError(
            f"device is {device!r}, but torch {torch.__version__} sees {count} GPUs, numbered from 0; check "
            "CUDA_VISIBLE_DEVICES, or pass 'cpu'"
        )
    if len(set(named)) < len(named):
        raise ValueError(f"device is {device!r}, which names a GPU twice")
    gpus = named or list(range(count))
    if len(gpus) > 1 and batch_size and batch_size % len(gpus):
        raise ValueError(f"batch_size is {batch_size}, which does not divide among {len(gpus)} GPUs; use a multiple")

    log = (logger or logging.getLogger("fastcore.training")).info
    if not gpus:
        log(f"Using torch {torch.__version__} on the CPU")
        return torch.device("cpu")
    for gpu in gpus:
        properties = torch.cuda.get_device_properties(gpu)
        mebibytes = properties.total_memory / 2**20
        log(f"Using torch {torch.__version__} on cuda:{gpu} ({properties.name}, {mebibytes:.0f} MiB)")
    # In a process group, each rank has set its own GPU already. If that is one of those named, it stays.
    if named and not (in_group() and torch.cuda.current_device() in named):
        torch.cuda.set_device(named[0])
    return torch.device("cuda", torch.cuda.current_device())


def time_synchronized() -> float:
    """Wait for the current GPU's pending work, and then read the clock.

    Returns:
        ``time.time()``, in seconds.
    """
    if torch.cuda.is_initialized():  # otherwise nothing is pending, and waiting would create a CUDA context
        torch.cuda.synchronize()
    return time.time()
