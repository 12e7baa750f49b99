"""The errors that reach users. Each message names the cause and what would work."""


class BenchError(Exception):
    """A failure that needs no traceback to be understood."""


class UsageError(BenchError):
    """A bad option or input file: exit status 2."""


class RunError(BenchError):
    """A run cannot start or go on: exit status 1."""


class Unsupported(BenchError):
    """The backend cannot do what the scenario measures."""


def describe(error: BaseException) -> str:
    if isinstance(error, BenchError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
