"""The private attributes of MONAI's `Warp`."""

from typing import Any


def warp_modes(warp: Any) -> tuple[Any, Any]:
    """The interpolation and the padding that it gives to torch. MONAI 1.6 renamed both."""
    if hasattr(warp, "_interp_mode_native"):
        return warp._interp_mode_native, warp._padding_mode_native
    return warp._interp_mode, warp._padding_mode
