"""The exceptions whose messages are meant for users."""

from importlib.util import find_spec


class InputError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits with status 2."""


class Refused(InputError):
    """A profile store will not do this. The message starts with the kind of fault, such as "Wrong key"."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(kind, cause)
        self.kind, self.cause = kind, cause

    def __str__(self) -> str:
        return f"{self.kind}: {self.cause}"


class ExportError(RuntimeError):
    """An exported model failed its check. The command line prints the message and exits with status 1."""


def described(error: BaseException) -> str:
    """Any exception in one line."""
    return (
        str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    )


def require(module: str, extra: str) -> None:
    """If an optional package is missing, give a command that brings it, however isri itself was installed."""
    if find_spec(module) is None:
        from importlib.metadata import requires

        from packaging.requirements import Requirement

        needs = map(Requirement, requires("isri") or ())
        wanted = [f'"{n.name}{n.specifier}"' for n in needs if n.marker and n.marker.evaluate({"extra": extra})]
        in_clone = f"pip install '.[{extra}]'"
        raise InputError(f"This needs the extra {extra}. Run: pip install {' '.join(wanted)}  (in a clone: {in_clone})")
