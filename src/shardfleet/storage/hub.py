"""hf:// URLs. A branch can move under an open file, and the Hub limits listings, so each is read at one commit."""

import re
import threading
import time
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from shardfleet.model.errors import DeadUrlError
from shardfleet.model.rows import Fetching
from shardfleet.storage.drivers import Driver

_PATH = re.compile(r"(datasets/|spaces/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(/.*)?")
_COMMIT_KEPT = 60.0  # seconds, so that a consumer which lives long sees what a later publish did


class Hub(Driver):
    def __init__(self, location: str, settings: Fetching) -> None:
        super().__init__(location, settings)
        self._shared: Any = None
        self._commit = lru_cache(maxsize=64)(self._ask_for_commit)
        self._lock = threading.Lock()

    def _connect(self) -> Any:
        from huggingface_hub import HfFileSystem

        self._shared = self._shared or HfFileSystem(skip_instance_cache=True)
        return self._shared

    def _afresh(self, system: Any) -> Any:
        return system  # the listing of a commit never changes

    def _path(self, system: Any, name: str) -> str:
        path = self._url(name).removeprefix("hf://").rstrip("/")
        if (parts := _PATH.fullmatch(path)) is None or parts[2].startswith(("datasets/", "spaces/")):
            raise DeadUrlError(
                self._cannot(name, "names no repository"), "Write hf://datasets/owner/name/folder."
            )
        kind, repository, revision, below = parts.groups("")
        with self._lock:
            commit = self._commit(kind, repository, unquote(revision), time.monotonic() // _COMMIT_KEPT)
        return f"{kind}{repository}@{commit}{below}"

    def _ask_for_commit(self, kind: str, repository: str, revision: str, _period: float) -> str:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import HfHubHTTPError

        revision = "refs/convert/parquet" if revision == "~parquet" else revision
        try:
            found = HfApi().repo_info(
                repository, repo_type=kind.rstrip("s/") or None, revision=revision or None
            )
        except HfHubHTTPError as error:
            if error.response.status_code not in (401, 403, 404):
                raise
            raise DeadUrlError(
                f"The Hub has no {kind}{repository}{revision and '@'}{revision}, or keeps it from this user.",
                "Check the name and the revision; a data set's begins with hf://datasets/. "
                "For a private or gated one, set HF_TOKEN.",
            ) from None
        return str(found.sha)
