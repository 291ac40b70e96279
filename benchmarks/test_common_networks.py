"""A training step and a prediction of each network in common_networks.json, which has them as MONAI's bundles do.

A network whose package is missing is left out, and so is OpenVINO.
"""

import copy
import functools
import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
from monai.bundle import ConfigParser

from fastcore._ops import buffers
from fastcore.nn import accelerate

TITLE = "Common networks"
DEVICES = ["cpu"]
TURNS = 3

TABLE = json.loads(Path(__file__).with_name("common_networks.json").read_text())
CASES = {
    f"{row['name']} {'x'.join(map(str, row['input']))}, {mode}": (row, mode == "training")
    for row in TABLE
    if importlib.util.find_spec(row["network"]["_target_"].partition(".")[0])
    for mode in ("training", "prediction")
}
OPENVINO = {"OpenVINO float32": {"INFERENCE_PRECISION_HINT": "f32"}, "OpenVINO default": {}}


def CONTENDERS(case, device):
    row, is_training = CASES[case]
    has_openvino = row.get("openvino") and not is_training and importlib.util.find_spec("openvino")
    return ["fastcore", "torch", *(OPENVINO if has_openvino else ())]


def built(row):
    """With no parameter all zero, as after some training. A diffusion network's last layers start so."""
    torch.manual_seed(0)
    model = ConfigParser({"network": row["network"]}).get_parsed_content("network")
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)
    return model, (torch.randn(row["input"]), *([torch.tensor(row["timesteps"])] if "timesteps" in row else []))


def step(model, inputs, is_training, index):
    """`index` picks one of several outputs, unless it is None."""
    model.train(is_training)

    def run():
        torch.manual_seed(0)
        with torch.set_grad_enabled(is_training):
            output = model(*inputs) if index is None else model(*inputs)[index]
        if is_training:
            model.zero_grad()
            output.backward(output.detach())
        return output.detach()

    return run


def by_openvino(model, inputs, options):
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that sends nothing
    import openvino

    converted = openvino.convert_model(model.eval(), example_input=inputs, input=[each.shape for each in inputs])
    options = options | {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.compile_model(converted, "CPU", options).create_infer_request()
    arrays = [each.numpy() for each in inputs]
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])


@functools.lru_cache(maxsize=1)
def contenders(case):
    row, is_training = CASES[case]
    stock, inputs = built(row)
    runs = {"fastcore": step(accelerate(copy.deepcopy(stock)), inputs, is_training, row.get("output"))}
    runs["torch"] = step(stock, inputs, is_training, row.get("output"))
    runs |= {name: by_openvino(stock, inputs, OPENVINO[name]) for name in CONTENDERS(case, "cpu")[2:]}
    expected = runs["torch"]()
    for name in runs.keys() - {"torch"}:
        assert (runs[name]() - expected).norm() <= (0.05 if name == "OpenVINO default" else 1e-3) * expected.norm()
    return runs


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_common_network(race, entry, request):
    case, _, contender = entry
    run = contenders(case)[contender]
    if request.node.name.endswith("-0]"):  # the first turn reads the peak memory, which idle buffers would hide
        buffers.release()
    race(run)
