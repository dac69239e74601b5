"""The exceptions whose messages are meant for users."""


class InputError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits with status 2."""


class ExportError(RuntimeError):
    """An exported model failed its check. The command line prints the message and exits with status 1."""
