"""The commit that each Hub branch stands for. A publish asks the Hub once, and consumers use its answer."""

import threading
from collections.abc import Callable, Mapping


class Commits:
    def __init__(self, published: Callable[[], Mapping[str, str]] = dict) -> None:
        self.asked: dict[str, str] = {}  # by `repository@revision`
        self._published = published
        self._lock = threading.Lock()

    def of(self, branch: str, ask: Callable[[], str]) -> str:
        """Return a branch's commit: the published one if there is one, or else what `ask` returned the first time."""
        if commit := self._published().get(branch):  # each time, since a consumer may outlive a publish
            return commit
        with self._lock:
            if branch not in self.asked:
                self.asked[branch] = ask()
            return self.asked[branch]
