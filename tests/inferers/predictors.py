"""Predictors whose outputs depend on the window, and images and options to run them with."""

import torch
from hypothesis import strategies as st
from torch.nn.functional import interpolate


def logits(windows, classes=3):
    """Exact arithmetic on each window alone, so that no bit depends on the batch."""
    return torch.cat([windows[:, :1].roll(shift, -1).flip(2) * (1 + shift) - shift for shift in range(classes)], 1)


def resized(windows, factor):
    return interpolate(logits(windows, 2), scale_factor=factor)


STRUCTURED = {
    "tuple": lambda x: (logits(x), logits(x, 5)),
    "list of one": lambda x: [logits(x)],
    "dictionary": lambda x: {"b": resized(x, 0.5), "a": logits(x)},
    "pyramid": lambda x: (logits(x), resized(x, 0.5), resized(x, 0.25)),
    "finer": lambda x: resized(x, 2),
    "half precision": lambda x: logits(x).half(),
    "bfloat16": lambda x: logits(x).bfloat16(),
    "channels last": lambda x: logits(x).movedim(1, -1).contiguous().movedim(-1, 1),
}


@st.composite
def jobs(draw):
    """Images, and the arguments that follow them. An image may be smaller than a window."""
    axes = draw(st.sampled_from([1, 2, 2, 3, 3]))

    def each_axis(values):
        return draw(st.tuples(*[st.sampled_from(values)] * axes))

    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    inputs = torch.randn(draw(st.integers(1, 2)), 2, *each_axis([3, 8, 11, 14]), generator=generator)
    return inputs, {
        "roi_size": each_axis([6, 7, 9, -1]),
        "sw_batch_size": draw(st.sampled_from([1, 3, 4, 50])),
        "predictor": logits,
        "overlap": each_axis([0, 0.25, 0.5, 0.7]),
        "mode": draw(st.sampled_from(["constant", "gaussian"])),
        "sigma_scale": each_axis([0.125, 0.4]),
        **draw(st.sampled_from([{}, {"cval": 2.0}, {"padding_mode": "replicate"}])),
    }
