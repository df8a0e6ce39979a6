"""Reading hf:// URLs. Each repository is read at one commit, since a branch can move under an open file."""

import re
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from shardfleet.spec.errors import DeadUrlError, NeedsUserError, ShardfleetError, StoreError
from shardfleet.spec.row_keys import FetchKeys
from shardfleet.storage import addresses
from shardfleet.storage.commits import Commits
from shardfleet.storage.drivers import Driver, status_of
from shardfleet.storage.pauses import Pause

T = TypeVar("T")
_PATH = re.compile(r"(datasets/|spaces/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(/.*)?")
_RESET = re.compile(r";\s*t\s*=\s*(\d+)")  # in `RateLimit: "api";r=0;t=55`
_USUAL_WAIT = 30.0
_MOST_WAITING = 3600.0  # for one request. The Hub's windows last five minutes
_HIGHER_LIMIT = "Set HF_TOKEN, which has a higher limit, or read fewer and larger files."

_pause = Pause()  # the limit is on this host's address or token
_ours = threading.local()  # the client is shared with the user's handler


class _RateLimited(ShardfleetError):
    def __init__(self, response: Any) -> None:
        super().__init__("The Hub's rate limit is reached")
        reset = _RESET.search(response.headers.get("RateLimit", ""))
        asked = addresses.retry_after(response.headers.get("Retry-After"), time.time())
        if reset:
            self.seconds: float = int(reset[1]) + 1
        else:
            self.seconds = asked or _USUAL_WAIT


def _raise_if_limited(response: Any) -> None:
    """Raise on a 429, before the Hub's client sleeps until the limit is reset, which would look like a hang."""
    if response.status_code == 429 and getattr(_ours, "is_calling", False):
        raise _RateLimited(response)


def _without_sleeping(action: Callable[[], T]) -> T:
    from huggingface_hub.utils import get_session  # type: ignore[attr-defined]

    hooks = getattr(get_session(), "event_hooks", {}).get("response", [])  # before 1.0 it does not sleep
    if _raise_if_limited not in hooks:
        hooks.append(_raise_if_limited)
    _ours.is_calling = True
    try:
        return action()
    except Exception as error:
        if status_of(error) == 429:
            raise _RateLimited(error.response) from None  # type: ignore[attr-defined]
        raise


class Hub(Driver):
    def __init__(self, location: str, settings: FetchKeys, commits: Commits) -> None:
        super().__init__(location, settings)
        self._shared: Any = None
        self._commits = commits

    def _connect(self) -> Any:
        from huggingface_hub import HfFileSystem

        self._shared = self._shared or HfFileSystem(skip_instance_cache=True)
        return self._shared

    def _uncached(self, system: Any) -> Any:
        return system  # the listing of a commit never changes

    def _call(self, name: str, action: Callable[[], T], patience: float = 1) -> T:
        deadline = time.monotonic() + _MOST_WAITING
        while True:
            _pause.wait()
            try:
                return super()._call(name, partial(_without_sleeping, action), patience)
            except _RateLimited as limited:
                if time.monotonic() + limited.seconds > deadline:
                    raise StoreError(self._cannot(name, "stays over the rate limit"), _HIGHER_LIMIT) from None
                _pause.extend(limited.seconds, limited.cause)

    def _denied(self, name: str, said: str) -> NeedsUserError:
        return NeedsUserError(
            self._cannot(name, "is gated or private, and this user has no access"),
            "Accept its terms on its page at the Hub, and set HF_TOKEN to a token that may read it.",
        )

    def _path(self, system: Any, name: str) -> str:
        path = self._url(name).removeprefix("hf://").rstrip("/")
        match = _PATH.fullmatch(path)
        kind, repository, revision, below = match.groups("") if match else ("", "", "", "")
        if not repository or repository.startswith(("datasets/", "spaces/")):
            raise DeadUrlError(
                self._cannot(name, "names no repository"), "Write hf://datasets/owner/name/folder."
            )
        ask = partial(_ask_for_commit, kind, repository, unquote(revision))
        commit = self._commits.of(f"{kind}{repository}@{revision}", ask)
        return f"{kind}{repository}@{commit}{below}"


def _ask_for_commit(kind: str, repository: str, revision: str) -> str:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    api = HfApi()
    repo_type = kind.removesuffix("s/") or None
    if revision == "~parquet":
        revision = "refs/convert/parquet"
    try:
        found = api.repo_info(repository, repo_type=repo_type, revision=revision or None)
    except HfHubHTTPError as error:
        if status_of(error) not in (401, 403, 404):
            raise
        at_revision = f"@{revision}" if revision else ""
        raise DeadUrlError(
            f"The Hub has no {kind}{repository}{at_revision}, or keeps it from this user.",
            "Check the name and the revision; a data set's begins with hf://datasets/. "
            "For a private or gated one, set HF_TOKEN.",
        ) from None
    if getattr(found, "gated", False):  # anyone may list it, so only a download would show this
        api.auth_check(repository, repo_type=repo_type)
    return str(found.sha)
