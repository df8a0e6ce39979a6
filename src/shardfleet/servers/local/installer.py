"""Programs from conda-forge, installed into the user's cache on first use."""

import asyncio
import hashlib
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING

import platformdirs

from shardfleet.host.files import FileLock, local_stand_in_for, refuses_locks
from shardfleet.servers.flaws import installed_flaws
from shardfleet.spec.errors import UnreachableError
from shardfleet.text.display import one_line
from shardfleet.text.passwords import without_passwords
from shardfleet.text.units import plural, show_duration, show_size

if TYPE_CHECKING:
    import rattler

Say = Callable[[str], None]

SERVER_SPECS = ("rabbitmq-server >=4,<5", "redis-server >=7.2")
_FIXED_SPECS = ("rabbitmq-server >=4.2.10,<4.3|>=4.3.4,<5", SERVER_SPECS[1])
_ASKING_PATIENCE = 120.0
CHANNEL = "conda-forge"
OWN_SERVERS = "use your own RabbitMQ and Redis by setting SHARDFLEET_AMQP_URL and SHARDFLEET_REDIS_URL"
_MARKER = ".installed"
_PROGRESS_EVERY = 5.0
_DEADLINE = 1800.0


def installed_servers() -> Path | None:
    """Return the best install that exists. An older one is kept, since servers may be running from it."""
    prefixes = (prefix_for("servers", specs) for specs in (_FIXED_SPECS, SERVER_SPECS))
    return next((prefix for prefix in prefixes if (prefix / _MARKER).exists()), None)


def ensure_servers_installed(say: Say) -> Path:
    return installed_servers() or ensure_installed("servers", SERVER_SPECS, say)


def ensure_redis_installed(say: Say) -> Path:
    """Alone it is a small download, since RabbitMQ brings Erlang."""
    return installed_servers() or ensure_installed("redis", SERVER_SPECS[1:], say)


def refresh_servers(say: Say) -> Path:
    """Install them, and replace builds with known flaws if the channel has better ones by now."""
    prefix = ensure_servers_installed(say)
    if installed_flaws(prefix) and _is_offered(_FIXED_SPECS):
        return ensure_installed("servers", _FIXED_SPECS, say)
    return prefix


def _is_offered(specs: Sequence[str]) -> bool:
    import rattler

    with tempfile.TemporaryDirectory() as index:
        try:
            asyncio.run(
                asyncio.wait_for(_solve(specs, rattler.Gateway(cache_dir=Path(index))), _ASKING_PATIENCE)
            )
        except Exception:  # no such build, or no network; rattler's errors share no base class
            return False
    return True


def ensure_installed(name: str, specs: Sequence[str], say: Say) -> Path:
    """Install these packages if needed, and return the folder that has their programs in `bin`."""
    prefix = prefix_for(name, specs)
    programs = " and ".join(spec.split()[0] for spec in specs)
    try:
        if not (prefix / _MARKER).exists():
            _install_once(prefix, specs, programs, say)
    except Exception as error:  # rattler's errors share no base class
        raise UnreachableError(
            f"Could not install {programs} from {CHANNEL} into {prefix}: "
            f"{without_passwords(one_line(str(error)))}",
            "Check the network and that folder (XDG_CACHE_HOME moves it). For a host that is offline, run "
            f"`shardfleet services install` on one that shares the folder. Or {OWN_SERVERS}.",
        ) from error
    return prefix


def prefix_for(name: str, specs: Sequence[str]) -> Path:
    # Hosts of different kinds may share one cache over NFS.
    identity = "\n".join([platform.system(), platform.machine(), *sorted(specs)])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
    cache = platformdirs.user_cache_path("shardfleet").absolute()
    usual = cache / f"{name}-{digest}"
    if os.path.exists(usual / _MARKER) or not refuses_locks(cache):
        return usual
    return (local_stand_in_for(cache) or cache) / usual.name  # two hosts could install over each other


def _install_once(prefix: Path, specs: Sequence[str], programs: str, say: Say) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.with_name(f"{prefix.name}.lock")) as lock:
        if not lock.try_acquire():
            say(f"Waiting for another command that is installing {programs}")
            lock.acquire()
        if (prefix / _MARKER).exists():
            return
        say(f"Installing {programs} into {prefix} (first use only)")
        shutil.rmtree(prefix, ignore_errors=True)  # what a killed install left
        prefix.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=prefix, prefix=".downloads", ignore_cleanup_errors=True) as work:
            _fetch_with_progress(prefix, Path(work), specs, say)
        (prefix / _MARKER).write_text("\n".join(specs))


def _fetch_with_progress(prefix: Path, downloads: Path, specs: Sequence[str], say: Say) -> None:
    outcome: Future[None] = Future()

    def work() -> None:
        try:
            outcome.set_result(asyncio.run(_fetch(prefix, downloads, specs, say)))
        except BaseException as error:
            outcome.set_exception(error)

    # Its own thread, because the caller's may already run an event loop, as a notebook's does.
    thread = Thread(target=work, name="install", daemon=True)
    started = time.monotonic()
    thread.start()
    thread.join(_PROGRESS_EVERY)
    while thread.is_alive():
        elapsed = time.monotonic() - started
        if elapsed > _DEADLINE:
            raise TimeoutError(f"not finished after {show_duration(elapsed)}")
        unpacked = len(list(downloads.glob("packages/[!.]*/info")))
        say(f"Still installing: {plural(unpacked, 'package')} unpacked after {show_duration(elapsed)}")
        thread.join(_PROGRESS_EVERY)
    outcome.result()


async def _solve(specs: Sequence[str], gateway: "rattler.Gateway") -> "list[rattler.RepoDataRecord]":
    import rattler

    return await rattler.solve(
        [CHANNEL], list(specs), gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
    )


async def _fetch(prefix: Path, downloads: Path, specs: Sequence[str], say: Say) -> None:
    import rattler

    records = await _solve(specs, rattler.Gateway(cache_dir=downloads / "index"))
    size = sum(record.size or 0 for record in records)
    say(f"Downloading {plural(len(records), 'package')}, {show_size(size)}")
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
