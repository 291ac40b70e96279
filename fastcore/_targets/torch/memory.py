"""Has all of torch's large CPU tensors come from the pool, and so spares its own ops their page faults too."""

from fastcore._ops import buffers
from fastcore._targets.target import Reporter, Setting


class Memory(Setting):
    part = "memory"

    def start(self, reporter: Reporter) -> None:
        reporter.at_uninstall(buffers.serve_all())


Memory("torch:memory")
