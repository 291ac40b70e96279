"""The exception and the warning of backend selection."""


class BackendError(RuntimeError):
    """A forced backend cannot run."""


class BackendWarning(RuntimeWarning):
    """The default backend is missing or broken, and plain PyTorch runs in its place."""
