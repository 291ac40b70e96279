"""Segmentation losses that take one pass forward and one pass backward."""

from typing import TYPE_CHECKING, Any

from fastcore.losses._dice import DiceBceMultilabelLoss

__all__ = ["DiceBceMultilabelLoss", "DiceCELoss", "DiceFocalLoss", "DiceLoss", "TverskyLoss"]

if TYPE_CHECKING:
    from fastcore.losses._family import DiceCELoss, DiceFocalLoss, DiceLoss, TverskyLoss
else:

    def __getattr__(name: str) -> Any:
        # These extend MONAI's classes, and MONAI takes seconds to import.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from fastcore.losses import _family

        return getattr(_family, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
