"""Phrases that many messages share."""

import re
from collections.abc import Iterable


def listing(items: Iterable[str], last: str = "and") -> str:
    *head, tail = list(items) or ["none"]
    return f"{', '.join(head)} {last} {tail}" if head else tail


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that names the nearest of `known`, if any is near."""
    try:
        import difflib
    except OSError:  # No descriptor is free, and the error that this is for matters more.
        return ""

    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(typed.lower(), by_lower, n=1, cutoff=0.55)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""


def printable(text: object, keep: str = "") -> str:
    """Text for a terminal, Markdown or a log, with control characters as escapes such as \\x1b.

    `keep` holds those that may stay, such as a message's line breaks.
    """
    if (text := str(text)).isprintable():
        return text
    # Line separators and direction overrides can disguise a line too. Joiners belong to scripts.
    controls = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda c: c[0] if c[0] in keep else ascii(c[0])[1:-1], text)
