"""What the kernels compile to. Every test reads one run of `make kernel-report`."""

import importlib
import json
import re
import sys

import pytest

from fastcore._ops.gather.cuda import KERNELS as GATHER_KERNELS
from tests.support import ROOT, run

triton = pytest.importorskip("triton")
pytest.importorskip("nvidia", reason="NVRTC is not installed")

pytestmark = pytest.mark.slow

# docs/checks.md gives the reason for each case and kernel whose loads are narrow.
NARROW_CASES = {
    "Dice: channels last",
    "Dice: one voxel",
    "softmax: 14 classes, weighted",
    "softmax: 14 classes, fp16, one-hot",
    "softmax: 14 classes, focal",
    "softmax: focal",
    "softmax: ignored index",
    "Dice: ignored mask",
    "metric: threshold",
    "softmax: odd length",
    "softmax: 32 classes, bf16, channels last",
    "metric: indices of 100 classes",
    "convert: 85 columns",
    "norm: group, odd length",
}
NARROW_KERNELS = {
    "blend_kernel",
    "dice_finalize_kernel",
    "step_scalars_kernel",
    "all_pairs_overlap_kernel",
    "all_pairs_overlap_backward_kernel",
    *GATHER_KERNELS,
    "norm_statistics_kernel",
    "norm_fixed_statistics_kernel",
    "norm_gradient_means_kernel",
}
WRITERS = {"dice_backward_kernel", "step_update_kernel", "box_convert_kernel", "paired_overlap_backward_kernel"}
WRITERS |= {"norm_forward_kernel", "norm_backward_kernel"}


@pytest.fixture(scope="module")
def report():
    return json.loads(run(sys.executable, "-m", "tools.kernel_report", "--json").stdout)


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def rows(report, request):
    return [row for row in report if row["architecture"] == request.param]


@pytest.mark.parametrize("architecture", [80, 90, "gfx942"])
def test_every_kernel_compiles(report, architecture):
    modules = [importlib.import_module(f"fastcore.kernels.{path.stem}") for path in (ROOT / "kernels").glob("_*.py")]
    functions = [f.fn for m in modules for f in vars(m).values() if isinstance(f, triton.runtime.KernelInterface)]
    launches = "".join(path.read_text() for path in (ROOT / "fastcore/_ops").rglob("*.py"))
    launched = {function.__name__ for function in functions if re.search(rf"kernels\.{function.__name__}\b", launches)}
    compiled = {row["kernel"] for row in report if row["architecture"] == architecture}
    assert compiled == launched.union(() if architecture == "gfx942" else GATHER_KERNELS)


def test_nothing_spills(rows):
    assert [row for row in rows if row["spilled"]] == []


def test_the_streaming_loops_move_128_bits(rows):
    streaming = [row for row in rows if row["kernel"] not in NARROW_KERNELS and row["case"] not in NARROW_CASES]
    assert [row for row in streaming if 128 not in row["loads"]] == []
    assert [row for row in streaming if row["kernel"] in WRITERS and 128 not in row["stores"]] == []


@pytest.mark.parametrize(
    ("case", "kernel", "read", "written"),
    [  # The bytes of one thread: eight elements of each tensor, or two boxes.
        ("Dice: fp32, odd length", "dice_sums_kernel", 8 * (4 + 4), 0),
        ("Dice: fp32, odd length", "dice_backward_kernel", 8 * (4 + 4), 8 * 4),
        ("Dice: soft, int64, odd length", "dice_backward_kernel", 8 * (4 + 8), 8 * 4),
        ("Dice: bf16, uint8, odd length", "dice_backward_kernel", 8 * 2, 8 * 2),
        ("Adam: fp32, odd length", "step_update_kernel", 8 * 5 * 4, 8 * 5 * 4),
        ("Adam: bf16, odd length", "step_update_kernel", 8 * 5 * 2, 8 * 5 * 2),
        ("SGD: fp32, odd length", "step_update_kernel", 8 * 3 * 4, 8 * 3 * 4),
        ("convert: 2D, odd length", "box_convert_kernel", 2 * 16, 2 * 16),
        ("convert: 3D, odd length", "box_convert_kernel", 2 * 24, 2 * 24),
        ("paired GIoU: 3D, odd length", "paired_overlap_backward_kernel", 2 * 2 * 24, 2 * 24),
    ],
)
def test_an_odd_length_leaves_every_tensor_wide(rows, case, kernel, read, written):
    (row,) = (row for row in rows if (row["case"], row["kernel"]) == (case, kernel))
    assert 16 * row["loads"].count(128) >= read
    assert 16 * row["stores"].count(128) >= written


def test_a_thread_holds_all_channels_of_its_voxels_up_to_16_classes(rows):
    # The kernel that sums has the same tiles, and must exchange its totals at the end.
    few = [row for row in rows if row["case"].startswith("softmax") and not re.search("32|128", row["case"])]
    assert {row["exchanges"] for row in few if row["kernel"] == "dice_backward_kernel"} == {0}


def test_the_table_has_a_line_for_each_kernel_of_each_case(report):
    from tools.kernel_report.__main__ import table

    lines = [[cell.strip() for cell in line.strip("|").split("|")] for line in table(report).splitlines()[2:]]
    rows = [row for row in report if row["architecture"] != "gfx942"]
    assert 2 * len(lines) == len(rows)
    registers = " / ".join(str(row["registers"]) for row in rows if row["case"] == "convert: 2D, odd length")
    assert ["convert: 2D, odd length", "box_convert_kernel", registers, "0", "128", "128"] in lines


def test_a_spill_would_show():
    code = """
from fastcore._ops.gather import cuda as gather
from tools.kernel_report import compilers, usage
gather.OPTIONS += ("--maxrregcount=24",)
print(usage.usage(compilers.gather_kernels(80)[0]).spilled)"""
    assert int(run(sys.executable, "-c", code).stdout) > 0
