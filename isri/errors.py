"""The exceptions whose messages are meant for users."""

from importlib.util import find_spec


class InputError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits with status 2."""


class Refused(InputError):
    """A profile store will not do this. The message starts with the kind of fault, such as "Wrong key"."""

    @property
    def kind(self) -> str:
        return str(self).partition(":")[0]


class ExportError(RuntimeError):
    """An exported model failed its check. The command line prints the message and exits with status 1."""


def require(module: str, extra: str) -> None:
    """Name the extra that brings an optional package, if that is missing."""
    if find_spec(module) is None:
        raise InputError(f"This needs {module}; in isri's folder, run: pip install '.[{extra}]'")
