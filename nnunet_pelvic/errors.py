"""The one exception that users are meant to read."""

from collections.abc import Iterable


class InputError(Exception):
    """Input that cannot be used. The message names the file, the cause and the remedy, in one paragraph."""


def name_some(names: Iterable[object], most: int = 6) -> str:
    """A list for a message, cut short if it is long."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
