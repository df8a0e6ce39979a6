"""Telling by its name that a variable, a param or a URL's parameter holds a secret."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r".*(key|token|secret|password|passwd|passphrase|credentials?)|pass|pwd|auth|authorization"
)
_SIGNATURE_WORD = re.compile(
    r"sig|signature|hmac|jwt|(api|access|auth)?token|apikey|secret|credential|auth|password"
)
# A cursor says which page is wanted, and lets nobody in.
_CURSOR_WORDS = frozenset({"page", "next", "continuation", "sync", "cursor", "start"})
# What S3, Google, Azure and CloudFront put beside a signature. It changes whenever a URL is signed anew.
_BESIDE_A_SIGNATURE = re.compile(
    r"x-(amz|goog|oss|xet)-.*|awsaccesskeyid|googleaccessid|key-pair-id|policy|expir.*|exp|ttl|nonce"
    r"|s[vtepris]|spr|sip|srt|ses|sdd|sk(oid|tid|t|e|s|v)|sa?uoid|scid|rsc[cdelt]|response-.*"
)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return any(map(_SECRET_WORD.fullmatch, _words(name)))


@lru_cache(maxsize=4096)
def is_signature(parameter: str) -> bool:
    """A bare `key` is not taken for one, since it often names the file."""
    words = _words(parameter)
    is_named_key = words[-1:] == ["key"] and not {"api", "access", "auth"}.isdisjoint(words)
    return _CURSOR_WORDS.isdisjoint(words) and (is_named_key or any(map(_SIGNATURE_WORD.fullmatch, words)))


def goes_with_a_signature(parameter: str) -> bool:
    return is_signature(parameter) or bool(_BESIDE_A_SIGNATURE.fullmatch(parameter.lower()))
