"""Locations: local paths, s3:// URLs and web URLs, all kept as text."""

import os
import re

S3 = "s3://"
_WEB = re.compile("https?://", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?[]")


def is_remote(location: str) -> bool:
    return location.startswith(S3)


def is_web(location: str) -> bool:
    return _WEB.match(location) is not None


def resolve(location: str, base: str) -> str:
    """`location` made absolute against the folder or prefix `base`."""
    if is_remote(location) or is_web(location):
        return location
    if is_remote(base) and not os.path.isabs(location):
        return S3 + os.path.normpath(f"{base.removeprefix(S3)}/{location}")
    return os.path.normpath(os.path.join(base, location))


def split(location: str) -> tuple[str, str]:
    """The folder that holds `location`, and its name there."""
    folder, slash, name = location.rpartition("/")
    return folder or slash, name


def split_glob(pattern: str) -> tuple[str, str]:
    """The folders before the first wildcard, and the rest. The rest is empty if there is no wildcard."""
    wildcard = _WILDCARD.search(pattern)
    if wildcard is None:
        return pattern, ""
    folder, start = split(pattern[: wildcard.start()])
    return folder, start + pattern[wildcard.start() :]


def shown(url: str) -> str:
    """Without its password and its query, which may be a signature."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"[:200]
