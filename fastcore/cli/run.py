"""The `run` command: runs a script or module as `python` would, under `fastcore.patch`. It imports no torch."""

from __future__ import annotations

import argparse
import builtins
import io
import os
import pkgutil
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any

from fastcore import patch
from fastcore._compat.processes import prepends_script_folder, run_module_as_main
from fastcore.cli.common.flag_types import count

_HELP = "run an unedited script, command or module, with fastcore in place of torch's, MONAI's and nnU-Net's code"
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(patch.__file__))
_PASSING_FOLDERS = tuple(os.path.join(_PACKAGE_FOLDER, name, "") for name in ("patch", "_targets", "_compat"))


def add_run_command(commands: Any) -> None:
    """List the command. `run_script` parses its flags, since the program's own must reach it untouched."""
    commands.add_parser("run", help=_HELP)


def run_script(argv: Sequence[str]) -> int:
    """Become the program that `argv` names. Its exceptions pass through, for the interpreter to end with."""
    parser = _parser()
    end = _end_of_flags(argv)
    flags, program = parser.parse_args(argv[:end]), list(argv[end:])
    program = program[1:] if program[:1] == ["--"] else program
    if program[:1] and program[0].startswith("-m") and program[0] != "-m":
        program[:1] = ["-m", program[0][2:]]
    if program in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    if program[0] != "-m" and not os.path.exists(program[0]):
        if not (path := _find_command(program[0])):
            parser.error(f"there is no script {program[0]!r}, and no command of that name")
        if not _is_python(path):
            parser.error(f"the command {path} is not a Python script; name the script or the module that it runs")
        program[0] = path
    disabled = [part for part in patch.PARTS if getattr(flags, f"no_{part}")]
    check = flags.check_calls or flags.check
    try:
        patch.install(disable=disabled, check=check, quiet=flags.quiet, verbose=flags.verbose, json=flags.json)
    except ValueError as error:
        parser.error(str(error))
    try:
        _run_as_main(program)
    except SystemExit:
        raise
    except BaseException:
        _hide_own_frames_at_exit()
        raise
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastcore run",
        usage="%(prog)s [options] (script.py | command | -m module) [its arguments]",
        description=f"{_HELP[0].upper()}{_HELP[1:]}.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--check", action="store_true", help="compare each part's first calls with stock, and time both"
    )
    parser.add_argument("--check-calls", type=count, metavar="N", help="as --check, for N calls in place of 3")
    parser.add_argument("--quiet", action="store_true", help="print no report at exit")
    parser.add_argument("--verbose", action="store_true", help="list every reason in the report, and all that is left")
    parser.add_argument("--json", metavar="FILE", help="also write the report to this file, as JSON")
    for part, what in patch.PARTS.items():
        parser.add_argument(f"--no-{part}", action="store_true", help=f"leave alone {what}")
    return parser


def _end_of_flags(argv: Sequence[str]) -> int:
    """The index of the script, of `-m` or of `--`. All from there on belongs to the program."""
    for index, word in enumerate(argv):
        is_value = index > 0 and argv[index - 1] in ("--check-calls", "--json")
        if not is_value and (word == "--" or word.startswith("-m") or not word.startswith("-")):
            return index
    return len(argv)


def _find_command(name: str) -> str | None:
    """A console script. This environment's comes first, since it is this Python that will run it."""
    return shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def _is_python(path: str) -> bool:
    """For a long path to Python, pip writes a shell's first line, and names Python on the second."""
    with open(path, "rb") as file:
        first, second = file.readline(4096), file.readline(4096)
    return first.startswith(b"#!") and (b"python" in first or second.startswith(b"'''exec'"))


def _run_as_main(program: list[str]) -> None:
    # Not `runpy.run_path`: it puts the old `__main__` back while threads and exit handlers may still pickle by it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    sys.modules["__mp_main__"] = main  # its name in a spawned child, and so in the pickles that come from one
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    sys.argv[:] = ["-m", *program[2:]] if program[0] == "-m" else program
    if program[0] == "-m":
        if prepends_script_folder():  # the console script has put its own folder there
            sys.path[0] = os.getcwd()
        run_module_as_main(program[1], sets_argv=True)
        return
    path = os.path.join(os.getcwd(), program[0])
    if pkgutil.get_importer(path):  # a folder or a zip file, with a __main__.py
        sys.path[: int(prepends_script_folder())] = [path]
        run_module_as_main("__main__", sets_argv=False)
        return
    if prepends_script_folder():
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        source = file.read()
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _hide_own_frames_at_exit() -> None:
    """Have the exception that is on its way out shown as it would be without fastcore, by the program's own hook."""
    show = sys.excepthook

    def show_trimmed(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        sys.excepthook = show
        while traceback and traceback.tb_frame.f_code is not _run_as_main.__code__:
            traceback = traceback.tb_next
        error.__traceback__ = traceback.tb_next if traceback else error.__traceback__
        pending: list[BaseException | None] = [error]
        seen = set()
        while pending:
            if (each := pending.pop()) is not None and id(each) not in seen:
                seen.add(id(each))
                each.__traceback__ = _without_own_frames(each.__traceback__)
                pending += [each.__cause__, each.__context__]
        show(kind, error, error.__traceback__)

    sys.excepthook = show_trimmed


def _without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Leaves out the frames that only pass a call on. One that has raised the error stays."""
    entries = []
    while traceback:
        code = traceback.tb_frame.f_code
        is_ours = code.co_filename.startswith(_PASSING_FOLDERS)
        entries += [] if is_ours and traceback.tb_next else [traceback]
        traceback = traceback.tb_next
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
