"""Locations: local paths and URLs, all kept as text."""

import hashlib
import os
import re
from urllib.parse import quote

from shardfleet.text.secret_names import goes_with_a_signature, is_signature

S3 = "s3://"
INPUT_AWS = "SHARDFLEET_INPUT_AWS_"  # begins the variables that replace the AWS_* ones for inputs
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+_]*)://")
_WILDCARD = re.compile(r"[*?[]|\{[^{}]*(,|\.\.|\{)")
_WEB_QUERY = re.compile(r"""(https?://[^\s?"]*)\?([^\s"]*)""", re.IGNORECASE)
_NETWORK_SCHEMES = frozenset({"http", "https", "s3", "hf", "gs", "gcs", "az", "abfs", "abfss"})


def scheme_of(location: str) -> str:
    """Empty for a path."""
    return found[1].lower() if (found := _SCHEME.match(location)) else ""


def is_remote(location: str) -> bool:
    return _SCHEME.match(location) is not None


def is_s3(location: str) -> bool:
    return location.startswith(S3)


def is_web(location: str) -> bool:
    return scheme_of(location) in ("http", "https")


def is_foreign(location: str) -> bool:
    """Neither a disk nor a bucket: it can only be read, and may not answer when it is asked about a file."""
    return is_remote(location) and not is_s3(location)


def has_stray_query(location: str) -> bool:
    """Only a web server is sent a query. Elsewhere it would be taken for part of a name, and shown."""
    return is_foreign(location) and not is_web(location) and re.search(r"\?\w+=", location) is not None


def origin_of(location: str) -> str:
    """The bucket or the host. Empty for a path."""
    return found[0] if (found := re.match(f"{_SCHEME.pattern}[^/?]*", location)) else ""


def may_name(table: str, location: str) -> bool:
    """A table from elsewhere is other people's data, and many a scheme leads to this machine's own files."""
    return not is_remote(table) or scheme_of(location) in (*_NETWORK_SCHEMES, scheme_of(table))


def join(folder: str, name: str) -> str:
    return f"{folder}/{quote(name) if is_web(folder) else name}"


def resolve(location: str, base: str) -> str:
    """`location` made absolute against the folder or prefix `base`."""
    if is_remote(location):
        return location
    if is_remote(base) and not os.path.isabs(location):
        scheme, _, rest = join(base, location).partition("://")
        return f"{scheme}://{os.path.normpath(rest)}"
    return os.path.normpath(os.path.join(base, location))


def split(location: str) -> tuple[str, str]:
    """The folder that holds `location`, and its name there. A web URL's query is in neither."""
    folder, slash, name = (re.split("[?#]", location)[0] if is_web(location) else location).rpartition("/")
    return folder or slash, name


def split_glob(pattern: str) -> tuple[str, str]:
    """The folders before the first wildcard or braces, and the rest. The rest is empty if there are none."""
    wildcard = _WILDCARD.search(pattern)
    if wildcard is None:
        return pattern, ""
    folder, start = split(pattern[: wildcard.start()])
    return folder, start + pattern[wildcard.start() :]


def shown(location: str) -> str:
    """Without a password, or a web URL's query, which may be a signature."""
    if not is_foreign(location):
        return location
    scheme, _, rest = (location.partition("?")[0] if is_web(location) else location).partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def unsigned(text: str) -> str:
    """With each signed URL reduced to what stays the same when it is signed anew."""

    def reduced(url: re.Match[str]) -> str:
        pairs = [(pair.partition("=")[0], pair) for pair in url[2].split("&")]
        if not any(is_signature(name) for name, _ in pairs):
            return url[0]
        return f"{url[1]}?{'&'.join(pair for name, pair in pairs if not goes_with_a_signature(name))}".rstrip(
            "?"
        )

    return _WEB_QUERY.sub(reduced, text) if "?" in text else text


def query_hash(url: str) -> str:
    """Of what a web URL's query says of which file is meant. Empty if it says nothing."""
    query = unsigned(url.partition("#")[0]).partition("?")[2]
    return hashlib.sha256(query.encode(errors="surrogateescape")).hexdigest()[:8] if query else ""
