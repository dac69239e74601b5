"""The one exception for input that isri refuses."""


class InputError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits with status 2."""
