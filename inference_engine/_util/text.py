"""Text as people save and type it, and phrases that many messages share."""

import re
from collections.abc import Iterable

QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
#: What stands for bytes that did not decode, with `errors="replace"`.
UNDECODED = "\ufffd"
#: The likeness of two words that are a slip of the finger apart.
NEAR = 0.72
_SCHEME = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)


def decode(data: bytes, errors: str) -> str:
    """UTF-8, unless a byte-order mark says otherwise."""
    import webencodings  # A worker may not have it.

    return str(webencodings.decode(data, "utf-8", errors=errors)[0])


def normal_key(key: str) -> str:
    """`API  framework`, `api-framework` and `API_framework` are all `api_framework`."""
    return re.sub(r"[\s_-]+", "_", key.strip().lower())


def unquote(value: str) -> str:
    value = value.strip()
    closing = QUOTES.get(value[:1])
    if closing and len(value) > 1 and value.find(closing, 1) == len(value) - 1:
        return value[1:-1].strip()
    return value


def listing(items: Iterable[str], last: str = "and") -> str:
    *head, tail = list(items) or ["none"]
    return f"{', '.join(head)} {last} {tail}" if head else tail


def nearest(typed: str, known: Iterable[str], likeness: float) -> str | None:
    """The one of `known` that is most like `typed`, if any has this likeness, from 0 to 1."""
    import difflib

    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(typed.lower(), by_lower, n=1, cutoff=likeness)
    return by_lower[near[0]] if near else None


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that names the nearest of `known`, if any is near."""
    near = nearest(typed, known, 0.55)
    return f" Did you mean {near}?" if near else ""


def is_url(source: str) -> bool:
    return bool(_SCHEME.match(source))


def without_secrets(source: str) -> str:
    """Of a URL, even a mistyped one, only the host. Cameras take passwords in its path too."""
    if not (is_url(source) or re.search(r"^[^/]*:.*[@=]", source)):
        return source
    scheme = match[0] if (match := _SCHEME.match(source)) else ""
    user, _, rest = source.removeprefix(scheme).rpartition("@")
    host = re.match(r"(\[[\w:.]+]|[\w.-]+)(:\d{1,5})?(?=[/?#]|$)", rest)
    # In a path or a query, the "@" may be within a password, and then so is what follows it.
    is_past_the_host = re.search(r"(?<!:)/|[?=]", user)
    return scheme + (host[0] if host and not is_past_the_host else "...")
