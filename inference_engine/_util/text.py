"""Phrases that many messages share."""

from collections.abc import Iterable


def listing(items: Iterable[str], last: str = "and") -> str:
    *head, tail = list(items) or ["none"]
    return f"{', '.join(head)} {last} {tail}" if head else tail


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that names the nearest of `known`, if any is near."""
    import difflib

    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(typed.lower(), by_lower, n=1, cutoff=0.55)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""
