"""What the tests that start other processes or set the threads share."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np
import torch

ROOT = Path(__file__).parent.parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def environment(extra=None):
    """This process's, with none of the suite's own switches."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("FASTCORE_", "TRITON_INTERPRET"))}
    return inherited | (extra or {})


def torchrun(ranks=2):
    """The start of a command that runs on that many processes, which meet on loopback."""
    meeting = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    return (sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting)


def run(*command, cwd=ROOT, env=None, check=True):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment(env), capture_output=True, text=True, timeout=900
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(code, **options):
    return run(sys.executable, "-c", code, **options)


def save(path, array):
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)


def decathlon(folder, shape=(16, 18, 17), cases=6, channels=None, values=(1, 2), suffix=".nii.gz"):
    """A data set that is quick to learn: one bright box and one dark box in noise."""
    rng = np.random.default_rng(0)
    entries = []
    for part in ("imagesTr", "labelsTr"):
        (folder / part).mkdir(parents=True)
    for case in range(cases):
        label = np.zeros(shape, np.uint8)
        shift = rng.integers(3)
        label[1 + shift : 6 + shift, 3:13], label[9:14, 2 + shift : 12 + shift] = values
        image = rng.normal(100, 5, shape) + 50 * (label == values[0]) - 50 * (label == values[1])
        if channels:
            image = np.stack([image] * channels, axis=-1)
        entries.append({"image": f"./imagesTr/case_{case}{suffix}", "label": f"./labelsTr/case_{case}{suffix}"})
        save(folder / entries[-1]["image"], image.astype(np.float32))
        save(folder / entries[-1]["label"], label)
    labels = {"0": "background", str(values[0]): "bright", str(values[1]): "dark"}
    (folder / "dataset.json").write_text(json.dumps({"name": "Boxes", "labels": labels, "training": entries}, indent=1))
    return folder
