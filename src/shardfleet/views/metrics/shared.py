"""The metrics that the serving host of a shared run exports."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from shardfleet.host.ports import free_port
from shardfleet.output.host_record import SharedEndpoint
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.addresses import in_url
from shardfleet.servers.settings import load_settings
from shardfleet.spec.errors import ShardfleetError

if TYPE_CHECKING:
    from shardfleet.views.metrics.server import MetricsServer

log = logging.getLogger(__name__)


_USUAL_PORT = 9410


@contextmanager
def serve_shared_metrics(
    urls: ServerUrls, bind: str, endpoint: SharedEndpoint, token: str
) -> Iterator[int | None]:
    """Serve the metrics for the length of a `with` block, and give their port. With no port, warn and go on."""
    # A run that is not shared should not wait for these imports.
    from shardfleet.views.metrics.reader import ServerReader

    with ExitStack() as stack:
        try:
            server = stack.enter_context(_listening(bind))
        except ShardfleetError as error:
            log.warning("%s Going on without metrics.", error.cause)
            yield None
            return
        reader = stack.enter_context(ServerReader(urls))
        stack.enter_context(server.serving(reader.read, lambda: True, token))
        port = server.server_address[1]
        address = f"http://{in_url(endpoint.addresses[0])}:{port}/metrics"
        print(f"Metrics are at {address}?token={token}", file=sys.stderr)  # a log would mask the token
        yield port


def _listening(bind: str) -> "MetricsServer":
    from shardfleet.views.http import PortTakenError
    from shardfleet.views.metrics.server import MetricsServer

    settings = load_settings()
    if not settings.ports:
        with suppress(PortTakenError):
            return MetricsServer(bind, _USUAL_PORT)
    return MetricsServer(bind, free_port(among=settings.port_range))
