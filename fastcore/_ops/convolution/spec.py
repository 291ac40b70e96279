"""What a convolution's backend is told, beside the tensors."""

from collections.abc import Sequence
from typing import NamedTuple


class Geometry(NamedTuple):
    """A convolution without dilation or groups. Each tuple has one number per spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]

    def output_shape(self, input: Sequence[int], weight: Sequence[int]) -> tuple[int, ...]:
        """From the shapes of the input and the weight."""
        axes = zip(input[2:], weight[2:], self.stride, self.padding, self.output_padding, strict=True)
        if self.transposed:
            return input[0], weight[1], *[(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]
        return input[0], weight[0], *[(n + 2 * p - k) // s + 1 for n, k, s, p, _ in axes]

    def torch_arguments(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], bool, tuple[int, ...], int]:
        """What `torch.convolution` takes after the tensors."""
        return self.stride, self.padding, (1,) * len(self.stride), self.transposed, self.output_padding, 1


class TorchPasses(NamedTuple):
    """Which passes of a layer torch's ops run, in place of the backend."""

    output: bool
    input_gradient: bool


NO_TORCH_PASSES = TorchPasses(False, False)
