"""How commands get their servers: the ones that the environment names, else the shared local ones."""

import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from shardfleet.queue.urls import ServerUrls
from shardfleet.servers import flaws
from shardfleet.servers.addresses import bind_address, parse_public_host
from shardfleet.servers.local.installer import Say
from shardfleet.servers.local.servers import LocalServers
from shardfleet.servers.local.state import ServerState
from shardfleet.servers.settings import Settings, load_settings
from shardfleet.spec.errors import UnreachableError, UsageError


@contextmanager
def use_servers(say: Say, wait: bool = True, *, needs_rabbit: bool = True) -> Iterator[ServerUrls]:
    """Yield the servers' URLs, starting the local ones if the environment names none.

    With `wait=False` a local RabbitMQ may still be booting: call `wait_for_broker` before using it. Unless it
    `needs_rabbit`, only Redis is started, and holds the queue too.
    """
    settings = load_settings()
    local = LocalServers(settings.home)
    if named := settings.urls:
        with _counted_if_local(local, named):
            yield named
        return
    with local.use(say, needs_rabbit=needs_rabbit) as state:
        local.wait_for_redis(state)
        if wait:
            local.wait_for_rabbit(state)
        yield _owner_urls(state, settings)


def wait_for_broker(urls: ServerUrls) -> None:
    """Wait until a local RabbitMQ has booted. Returns at once for any other."""
    settings = load_settings()
    local = LocalServers(settings.home)
    state = None if settings.urls else local.folder.read_state()
    if state and not urls.queue_in_redis and _are_local(urls, state):
        local.wait_for_rabbit(state)


@contextmanager
def running_servers() -> Iterator[ServerUrls | None]:
    """Like `use_servers`, but gives None where that would install or start something."""
    settings = load_settings()
    local = LocalServers(settings.home)
    if named := settings.urls:
        with _counted_if_local(local, named):
            yield named
        return
    with local.use_if_running() as state:
        if state and _become_ready(local, state, settings):
            yield _owner_urls(state, settings)
        else:
            yield None


def services_up(say: Say, public_host: str | None = None) -> ServerUrls:
    """Start the local servers, and keep them up until `services_down`."""
    settings = load_settings()
    local = LocalServers(settings.home)
    host = None if public_host is None else parse_public_host(public_host)
    with local.use(say, host) as state:
        local.wait_for_redis(state)
        local.wait_for_rabbit(state)
        local.pin()
    if state.public:
        warn_of_flaws(Path(state.prefix), bind_address(state.public.host), say)
    return _owner_urls(state, settings)


def warn_of_flaws(prefix: Path, bound_to: str, say: Say) -> None:
    if ipaddress.ip_address(bound_to).is_loopback:
        return
    if found := flaws.installed_flaws(prefix):
        say(f"The servers listen beyond loopback, with known flaws. {' '.join(found)} {flaws.ADVICE}")


def services_down(force: bool = False) -> bool:
    """Stop the local servers, keeping their data. False if they were not running."""
    return LocalServers(load_settings().home).stop(force)


def services_env(public: bool = False) -> dict[str, str]:
    """The variables that name the local servers: to this machine's commands, or to consumers elsewhere."""
    state = LocalServers(load_settings().home).running_state()
    command = "shardfleet services up --public HOST" if public else "shardfleet services up"
    if state is None:
        raise UnreachableError("The local servers are not running.", f"Start them with `{command}`.")
    urls = state.consumer_urls() if public else state.owner_urls()
    if urls is None:
        raise UsageError("The local servers listen on loopback only.", f"Open them with `{command}`.")
    return variables_for(urls)


def public_urls() -> ServerUrls | None:
    """How consumers elsewhere reach the servers that this command uses, after `services up --public`."""
    settings = load_settings()
    state = LocalServers(settings.home).running_state()
    if state is None or (settings.urls and not _are_local(settings.urls, state)):
        return None
    urls = state.consumer_urls()
    return replace(urls, connect_timeout=settings.connect_timeout) if urls else None


def variables_for(urls: ServerUrls) -> dict[str, str]:
    """The environment in which another shardfleet process uses these servers."""
    variables = {"SHARDFLEET_AMQP_URL": urls.amqp, "SHARDFLEET_REDIS_URL": urls.redis}
    if urls.ca_pem:
        variables["SHARDFLEET_CA"] = urls.ca_pem
    return variables


def _owner_urls(state: ServerState, settings: Settings) -> ServerUrls:
    return replace(state.owner_urls(), connect_timeout=settings.connect_timeout)


def _are_local(urls: ServerUrls, state: ServerState) -> bool:
    return any(own and own.redis == urls.redis for own in (state.owner_urls(), state.consumer_urls()))


def _become_ready(local: LocalServers, state: ServerState, settings: Settings) -> bool:
    try:
        local.wait_for_redis(state, settings.connect_timeout)
        local.wait_for_rabbit(state, settings.connect_timeout)
    except UnreachableError:
        return False
    return True


@contextmanager
def _counted_if_local(local: LocalServers, urls: ServerUrls) -> Iterator[None]:
    """Count this command as a user of the local servers if its URLs name them, as those of `services env` do."""
    state = local.running_state()
    if state and _are_local(urls, state):
        with local.use_if_running():
            yield
    else:
        yield
