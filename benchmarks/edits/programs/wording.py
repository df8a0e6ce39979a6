"""The user's second module."""


def emphasise(text: str) -> str:
    return text.upper()
