"""The error that the command line shows without a traceback."""


class InputError(ValueError):
    """Something that the user gave is wrong. The message names the cause and, where there is one, the fix."""
