"""Fits text into the size that OTLP backends allow one value."""

MAX_VALUE_BYTES = 60_000
"""Jaeger's badger storage drops a whole span if one value passes about 65,000 bytes."""


def fits(text: str, limit: int = MAX_VALUE_BYTES) -> bool:
    """Whether the text is valid Unicode within the limit."""
    if len(text) > limit:
        return False
    try:
        return text.isascii() or len(text.encode()) <= limit
    except UnicodeEncodeError:
        return False


def clip(text: str, limit: int = MAX_VALUE_BYTES) -> str:
    """The start of the text as valid Unicode, within the limit."""
    if fits(text, limit):
        return text
    return text[:limit].encode(errors="backslashreplace")[:limit].decode(errors="ignore")
