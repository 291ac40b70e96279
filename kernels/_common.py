"""Device functions that the kernels share."""

import triton
import triton.language as tl


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """An exact cast. The interpreter misreads subnormal bf16, so that case is spelled out."""
    if x.dtype == tl.bfloat16:
        result = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to nearest even. The interpreter truncates casts to bf16, so that rounding is spelled out."""
    if tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Rounded as on a CPU. Triton's own fp32 division may be two units off."""
    return tl.div_rn(x, y) if x.dtype == tl.float32 else x / y
