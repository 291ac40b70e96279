"""The errors that the command line reports as one line, without a traceback."""


class UserError(Exception):
    """A mistake that the user can correct, such as a bad flag or a missing file."""


class Ending(Exception):
    """Ends the run with a message and an exit status. Every rank raises it at the same point, so only one prints it."""

    def __init__(self, line: str, status: int = 1) -> None:
        super().__init__(line)
        self.status = status


def one_line(error: BaseException) -> str:
    return " ".join(str(error).splitlines())
