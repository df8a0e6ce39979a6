"""Requests to one bucket, with every fault put into words that hold no secret."""

import os
import threading
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import boto3
import botocore
from botocore import exceptions as boto
from botocore.config import Config

from shardfleet.spec.errors import NeedsUserError, StoreError
from shardfleet.storage.retries import retry
from shardfleet.text.display import one_line
from shardfleet.text.locations import INPUT_AWS, S3
from shardfleet.text.passwords import without_passwords

Reply = dict[str, Any]

_CONFIG = Config(
    connect_timeout=10,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": 3},
    max_pool_connections=64,
    tcp_keepalive=True,
    # Not every S3 look-alike knows the newer checksums. Uploads carry Content-MD5, which all of them check.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_SET_KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_SET_ENDPOINT = "For R2 or MinIO, set AWS_ENDPOINT_URL."
_NO_BUCKET = ("the bucket does not exist", f"Check its name, or create it. {_SET_ENDPOINT}")
_BAD_KEY = ("the store does not know this access key", f"Check AWS_ACCESS_KEY_ID. {_SET_ENDPOINT}")
_BAD_TOKEN = ("the session token is wrong or has expired", "Renew the credentials.")
_BAD_REGION = ("the region or the access key is malformed", "Check AWS_DEFAULT_REGION and AWS_ACCESS_KEY_ID.")
_DENIED = ("access is denied", "Check the credentials, and that they may list, read, write and delete there.")
_REFUSALS = {
    "NoSuchBucket": _NO_BUCKET,
    "InvalidBucketName": _NO_BUCKET,
    "InvalidAccessKeyId": _BAD_KEY,
    "Unauthorized": _BAD_KEY,
    "SignatureDoesNotMatch": ("the secret key is wrong", "Check AWS_SECRET_ACCESS_KEY."),
    "ExpiredToken": _BAD_TOKEN,
    "InvalidToken": _BAD_TOKEN,
    "InvalidTokenId": _BAD_TOKEN,
    "AuthorizationHeaderMalformed": _BAD_REGION,
    "InvalidRegionName": _BAD_REGION,
    "PermanentRedirect": ("the bucket is in another region", "Set AWS_DEFAULT_REGION to it."),
    "RequestTimeTooSkewed": ("this machine's clock is wrong", "Set the clock."),
    "InvalidObjectState": ("the file is archived", "Restore it first."),
    "NotImplemented": ("the store lacks a feature that is needed", "Use AWS S3, R2 or a recent MinIO."),
}
_VERBS = {"get": "read", "head": "read", "list": "list", "delete": "delete"}
_ATTEMPTS_WHEN_THROTTLED = 7
_KEY_NAMES = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
_creating = threading.Lock()


class Answered(Exception):
    """The store gave one of the error codes that the caller expects."""

    def __init__(self, code: str) -> None:
        super().__init__(code)
        self.code = code


@lru_cache(maxsize=8)
def _client(pid: int, settings: frozenset[tuple[str, str]], for_inputs: frozenset[tuple[str, str]]) -> Any:
    """Build a client, which takes a tenth of a second. `pid` and `settings` are only there to key the cache."""
    given = dict(for_inputs)
    options = {}
    keys = {f"aws_{name.lower()}": given.get(name) or None for name in _KEY_NAMES}
    region = given.get("REGION") or given.get("DEFAULT_REGION") or None
    session = boto3.session.Session(profile_name=given.get("PROFILE") or None, region_name=region, **keys)
    endpoint = given.get("ENDPOINT_URL_S3", given.get("ENDPOINT_URL"))
    if endpoint is not None:  # an empty one means AWS itself
        options["ignore_configured_endpoint_urls"] = True
    if given.get("NO_SIGN_REQUEST", "").lower() in ("1", "y", "yes", "true", "on"):
        options["signature_version"] = botocore.UNSIGNED
    config = _CONFIG.merge(Config(**options))
    return session.client(
        "s3", config=config, endpoint_url=endpoint or None, verify=given.get("CA_BUNDLE") or None
    )


class Bucket:
    def __init__(self, name: str, *, is_input: bool = False) -> None:
        self.name = name
        self._is_input = is_input
        self._client: Any = None

    @property
    def _for_inputs(self) -> dict[str, str]:
        if not self._is_input:
            return {}
        return {
            name.removeprefix(INPUT_AWS): value
            for name, value in os.environ.items()
            if name.startswith(INPUT_AWS)
        }

    def url(self, key: str) -> str:
        return one_line(f"{S3}{self.name}/{key}")

    def call(self, operation: str, expect: Collection[str] = (), **arguments: Any) -> Reply:
        """One request, retried a few times. Codes in `expect` raise Answered, and all else StoreError."""
        try:
            return self._send(operation, arguments)
        except boto.ClientError as error:
            code = str(error.response.get("Error", {}).get("Code"))
            if code in expect:
                raise Answered(code) from None
            fault = _refusal(code, _http_status(error))
        except (boto.BotoCoreError, ValueError) as error:
            fault = _failure(error)
        kind, cause, fix = fault
        if self._for_inputs:
            fix = fix.replace("AWS_", INPUT_AWS)
        if self._is_input and kind is NeedsUserError:
            fix += f" For a public bucket, set {INPUT_AWS}NO_SIGN_REQUEST=yes."
        url = self.url(arguments.get("Key", arguments.get("Prefix", "")))
        verb = _VERBS.get(operation.split("_")[0], "write")
        endpoint = f" at {without_passwords(self._client.meta.endpoint_url)}" if self._client else ""
        # Raised out here, so that no traceback shows boto's own text: that can quote keys and headers.
        raise kind(f"Cannot {verb} {url}{endpoint}: {cause}.", fix)

    def _send(self, operation: str, arguments: dict[str, Any]) -> Reply:
        def send_once() -> Reply:
            if "Body" in arguments:
                arguments["Body"].seek(0)
            reply: Reply = getattr(self._connected(), operation)(Bucket=self.name, **arguments)
            return reply

        # R2 takes one write a second to a key, and answers others with a 429 that boto does not retry.
        return retry(
            send_once,
            on=_is_throttled,
            attempts=_ATTEMPTS_WHEN_THROTTLED,
            first_wait=1.1,
            jitter=1,
            growth=1.3,
        )

    def _connected(self) -> Any:
        if self._client is None:
            settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
            with _creating:
                self._client = _client(os.getpid(), settings, frozenset(self._for_inputs.items()))
        return self._client

    def head(self, key: str) -> Reply | None:
        """Return an object's headers, or None if the bucket is there and the key is not."""
        try:
            return self.call("head_object", ("400", "401", "403", "404"), Key=key)
        except Answered:
            pass
        # A HEAD's error has no body, so only a GET tells a missing key from a missing bucket.
        try:
            self.call("get_object", ("NoSuchKey", "InvalidRange"), Key=key, Range="bytes=0-0")["Body"].close()
        except Answered as answer:
            if answer.code == "NoSuchKey":
                return None
        return self.call("head_object", Key=key)


def _http_status(error: boto.ClientError) -> int | None:
    status: int | None = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def _is_throttled(error: BaseException) -> bool:
    return isinstance(error, boto.ClientError) and _http_status(error) == 429


def _refusal(code: str, status: int | None) -> tuple[type[StoreError], str, str]:
    """Return the error class, cause and fix for an error that the store answered with."""
    shown = one_line(code[:60])
    known = _REFUSALS.get(code)
    if known is None and status in (401, 403):
        known = _DENIED
    if known:
        cause, fix = known
        return NeedsUserError, f"{cause} ({shown})", fix
    return (
        StoreError,
        f"the store answered {shown} (HTTP {status})",
        "Check the store's health and its quota.",
    )


def _failure(error: Exception) -> tuple[type[StoreError], str, str]:
    """Return the error class, cause and fix for a request that got no answer."""
    name = type(error).__name__
    if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
        return NeedsUserError, "no complete credentials were found", _SET_KEYS
    if isinstance(error, boto.ProfileNotFound):
        return NeedsUserError, "the profile in AWS_PROFILE does not exist", _SET_KEYS
    if isinstance(error, boto.ParamValidationError):
        return NeedsUserError, "that is not a valid bucket or file name", "Write s3://bucket/folder."
    if isinstance(error, boto.SSLError):
        return StoreError, "the TLS connection failed", "For a private certificate, set AWS_CA_BUNDLE."
    if isinstance(error, boto.ConnectionError | boto.HTTPClientError | boto.IncompleteReadError):
        return StoreError, f"there was no answer ({name})", "Check the network and AWS_ENDPOINT_URL."
    if isinstance(error, ValueError):
        return (
            NeedsUserError,
            "an AWS_* setting is not valid",
            "AWS_ENDPOINT_URL should look like https://host.",
        )
    return StoreError, f"boto3 could not make the request ({name})", "Check the AWS_* variables and ~/.aws."
