"""The one exception that users are meant to read."""


class InputError(Exception):
    """Input that cannot be used. The message names the file, the cause and the remedy, in one paragraph."""
