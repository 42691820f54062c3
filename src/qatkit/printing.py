"""Showing text that comes from a user's model or files."""


def printable(text: object) -> str:
    """Return ``text`` with control characters spelt out, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
