"""Finding and masking passwords and signatures by their form."""

import re

from shardfleet.text.secret_names import is_secret_name, is_signature

MASK = "***"
# Any query may be a signature.
_URL_QUERY = re.compile(r"""(https?:/[^\s?'"]*|://[^\s?'"]*(?=\?\w+=))\?[^\s'"]*[^\s'".,:)]""", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^:/@\s]*):[^\s,]+@")
_URL_TOKEN = re.compile(r"(https?://)[\w.~%-]{16,}@", re.IGNORECASE)  # in the place of a user
_PARAMETER = re.compile(r"""(?<=[?&])([\w.-]{1,64})=([^&\s'"]*[^&\s'".,:)])""")
_PASSWORD = re.compile(r"(password=|\b(?:Bearer|Authorization\W{1,4}(?:Basic|Token)) (?=\S{8}))[^&\s,'\"]+")
_UNGUESSABLE = re.compile(r"(?=.*\d)[\w%=+/~-]{24,}")


def _without_credentials(text: str) -> str:
    if "@" in text:
        text = _URL_TOKEN.sub(rf"\1{MASK}@", _URL_PASSWORD.sub(rf"\1:{MASK}@", text))
    return _PASSWORD.sub(rf"\1{MASK}", text)


def _is_secret(parameter: re.Match[str]) -> bool:
    name, value = parameter.groups()
    return is_signature(name) or is_secret_name(name) or bool(_UNGUESSABLE.fullmatch(value))


def has_password(text: str) -> bool:
    """Whether it holds a password or a signature. A harmless query does not count, though it is masked too."""
    return _without_credentials(text) != text or any(map(_is_secret, _PARAMETER.finditer(text)))


def without_passwords(text: str) -> str:
    text = _without_credentials(text)
    if "?" not in text and "&" not in text:
        return text
    text = _URL_QUERY.sub(rf"\1?{MASK}", text)
    # HTTP clients quote a request's path without its host.
    return _PARAMETER.sub(lambda found: f"{found[1]}={MASK}" if _is_secret(found) else found[0], text)
