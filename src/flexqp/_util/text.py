"""Formatting of text that comes from users."""


def escape_control_characters(text: str) -> str:
    """Replace each non-printable character of `text`, line breaks included, by its Python escape sequence."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def truncate_text(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length` characters. The middle is removed, because similar names differ at the end."""
    if len(text) <= max_length:
        return text
    suffix_length = max_length // 3
    return f"{text[: max_length - suffix_length - 3]}...{text[-suffix_length:]}"
