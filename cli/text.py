"""Printing what came from a user's files."""


def printable(line: str) -> str:
    """File names may hold control characters, or bytes that are not Unicode."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
