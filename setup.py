"""Builds the C++ extension. The package's metadata is in pyproject.toml."""

import os
import platform
import shlex
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError, CompileError

# Errno-free sqrt is one instruction. No -ffast-math: NaN and infinity must reach the user.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-math-errno", "-ffp-contract=fast", "-Wall"]
FLAGS += ["-fno-trapping-math"]  # lets loops with comparisons be vectorised, and changes no value
FLAGS += ["-fno-wrapv", "-fstrict-overflow"]  # Python's own flags would cost each loop an instruction

# For compiling and linking. Unlike CXXFLAGS, they come last and so override the flags above.
EXTRA = shlex.split(os.environ.get("FASTCORE_CXXFLAGS", ""))
FLAGS += EXTRA

# On Linux this resolves to the libgomp that torch has loaded. csrc/parallel.h calls it, with GCC and Clang alike.
OPENMP = ["-l:libgomp.so.1"] if sys.platform == "linux" else []

# csrc/simd/ is compiled once per entry. csrc/isa.h lists the same names.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64") and "universal" not in sysconfig.get_platform():
    AVX2 = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}

FAILED = """fastcore's C++ extension failed to compile: {error}

It needs a C++17 compiler (GCC or Clang; on Linux, with libgomp) and the Python headers.
To install without it, on the slower plain PyTorch backend, set FASTCORE_NO_EXTENSION=1."""


def files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc").glob(pattern))


class BuildExtension(build_ext):
    """Compiles on all cores, with one set of objects per instruction set, and explains a failed compile."""

    def compile_objects(self, ext: Extension) -> list[str]:
        """All but the extension's own source, which setuptools compiles."""
        options = {"macros": ext.define_macros, "include_dirs": ext.include_dirs, "extra_postargs": FLAGS}
        drivers = sorted({*files("**/*.cpp")} - {*files("simd/*.cpp"), *ext.sources})
        jobs = [(source, self.build_temp, options) for source in drivers]
        for name, flags in INSTRUCTION_SETS.items():
            options = {"macros": [("FASTCORE_ISA", name)], "extra_postargs": FLAGS + flags}
            jobs += [(source, os.path.join(self.build_temp, name), options) for source in files("simd/*.cpp")]
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
            return list(pool.map(lambda job: self.compiler.compile([job[0]], job[1], **job[2])[0], jobs))

    def build_extension(self, ext: Extension) -> None:
        try:
            ext.extra_objects = self.compile_objects(ext)
            super().build_extension(ext)
        except (BaseError, CCompilerError, OSError) as error:
            raise CompileError(FAILED.format(error=error)) from error


def extensions() -> list[Extension]:
    if os.environ.get("FASTCORE_NO_EXTENSION", "") not in ("", "0"):
        return []
    import pybind11

    return [
        Extension(
            "fastcore._C",
            sources=["csrc/bindings.cpp"],
            depends=files("**/*.h") + files("**/*.cpp") + ["kernels/_gather.h", "kernels/_gather_thread.h"],
            include_dirs=[pybind11.get_include()],
            define_macros=[("FASTCORE_HAS_AVX", str(int("avx2" in INSTRUCTION_SETS)))],
            extra_compile_args=FLAGS,
            extra_link_args=OPENMP + EXTRA,
            language="c++",
        )
    ]


# kernels/ installs as fastcore.kernels, because its top-level name is Hugging Face's.
PACKAGES = sorted({*find_packages(include=["fastcore", "fastcore.*"]), "fastcore.kernels"})

setup(packages=PACKAGES, ext_modules=extensions(), cmdclass={"build_ext": BuildExtension})
