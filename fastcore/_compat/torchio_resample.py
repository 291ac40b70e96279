"""The private method with which TorchIO's `Resample` lays out its output."""

from __future__ import annotations

from typing import Any


def resampler_of(transform: Any, interpolation: str, space: Any, subject: Any) -> Any:
    """The SimpleITK filter for an image that lies where the SimpleITK image `space` does."""
    return transform._get_resampler(transform.get_sitk_interpolator(interpolation), space, subject, transform.target)
