"""A compiled core for PyTorch and MONAI training."""

# fast.ai's package of the same name may overwrite this file, so nothing may depend on it.
from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)
__version__ = "0.3.0"
