"""Failures that end a command with one message and no traceback."""


class Failure(Exception):
    """A failure whose message says it all: where, what, and how to fix it."""

    exit_code = 1
    on_one_rank = False
    """Most are raised on every rank alike."""


class UserError(Failure, ValueError):
    """The user's input is wrong."""

    exit_code = 2


class SaveFirst(Failure):
    """Every rank has met `failure` between two steps, so the run can be saved before it ends."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class Stopped(SystemExit):
    """The run was asked to stop, and has saved. A script that does not catch this exits with 75."""

    exit_code = 75

    def __init__(self) -> None:
        super().__init__(self.exit_code)
