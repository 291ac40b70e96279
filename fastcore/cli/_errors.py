class UserError(Exception):
    """Something that the user can put right. It is shown as one line, without a traceback."""


class Ending(Exception):
    """Every rank raises it at the same point, so one line tells of it for them all."""

    def __init__(self, line: str, status: int = 1) -> None:
        super().__init__(line)
        self.status = status


def one_line(error: BaseException) -> str:
    return " ".join(str(error).splitlines())
