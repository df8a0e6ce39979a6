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
    """A URL's scheme in lower case. Empty for a path."""
    match = _SCHEME.match(location)
    return match[1].lower() if match else ""


def is_remote(location: str) -> bool:
    return _SCHEME.match(location) is not None


def is_s3(location: str) -> bool:
    return location.startswith(S3)


def is_web(location: str) -> bool:
    return scheme_of(location) in ("http", "https")


def is_foreign(location: str) -> bool:
    """Whether it is neither a disk nor a bucket. Such a place can only be read, and may not describe its files."""
    return is_remote(location) and not is_s3(location)


def has_stray_query(location: str) -> bool:
    """Whether a URL that is not a web URL has a query. It would be taken for part of a name, and shown."""
    return is_foreign(location) and not is_web(location) and re.search(r"\?\w+=", location) is not None


def origin_of(location: str) -> str:
    """A URL up to the end of its bucket or host. Empty for a path."""
    match = re.match(f"{_SCHEME.pattern}[^/?]*", location)
    return match[0] if match else ""


def may_name(table: str, location: str) -> bool:
    """Whether a table may name this location. A remote table is other people's data, so it gets no local files."""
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
    if is_web(location):
        location = re.split("[?#]", location)[0]
    folder, slash, name = location.rpartition("/")
    return folder or slash, name


def split_glob(pattern: str) -> tuple[str, str]:
    """The folders before the first wildcard or braces, and the rest. The rest is empty if there are none."""
    wildcard = _WILDCARD.search(pattern)
    if wildcard is None:
        return pattern, ""
    folder, start = split(pattern[: wildcard.start()])
    return folder, start + pattern[wildcard.start() :]


def shown(location: str) -> str:
    """The location without a password, and without a web URL's query, which may be a signature."""
    if not is_foreign(location):
        return location
    if is_web(location):
        location = location.partition("?")[0]
    scheme, _, rest = location.partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def unsigned(text: str) -> str:
    """The text with each signed URL reduced to what stays the same when it is signed anew."""

    def reduced(url: re.Match[str]) -> str:
        pairs = [(pair.partition("=")[0], pair) for pair in url[2].split("&")]
        if not any(is_signature(name) for name, _ in pairs):
            return url[0]
        query = "&".join(pair for name, pair in pairs if not goes_with_a_signature(name))
        return f"{url[1]}?{query}" if query else url[1]

    return _WEB_QUERY.sub(reduced, text) if "?" in text else text


def query_hash(url: str) -> str:
    """A hash of a web URL's query, apart from its signature. Empty if nothing else is there."""
    query = unsigned(url.partition("#")[0]).partition("?")[2]
    return hashlib.sha256(query.encode(errors="surrogateescape")).hexdigest()[:8] if query else ""
