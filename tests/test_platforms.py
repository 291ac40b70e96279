"""The package imports where Python lacks what only Unix has."""

from tests import forks

WITHOUT_UNIX = """
import importlib, mmap, os, pkgutil, signal, sys, monai, torch
for module, names in {
    os: "fork register_at_fork getuid sched_getaffinity sysconf O_DIRECTORY O_NOFOLLOW",
    mmap: "MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS PROT_READ",
    signal: "SIGALRM SIGHUP SIGKILL SIGUSR1",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
import fastcore
# Other libraries choose their code by the platform as they load, and this machine has only Unix's.
names = [found.name for found in pkgutil.iter_modules(fastcore.__path__, "fastcore.")]
names = [name for name in names if name not in ("fastcore.__main__", "fastcore.kernels")]
sys.platform = "win32"
sys.modules.update(fcntl=None, resource=None, pwd=None)
for name in names:
    importlib.import_module(name)
print(len(names))
"""


def test_every_package_imports_as_on_windows():
    assert int(forks.python("-c", WITHOUT_UNIX).stdout) > 15
