"""The metrics that the serving host of a shared run exports."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shardfleet.output.host_record import SharedEndpoint
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.addresses import in_url
from shardfleet.spec.errors import UsageError

log = logging.getLogger(__name__)


@contextmanager
def serve_shared_metrics(urls: ServerUrls, bind: str, endpoint: SharedEndpoint, token: str) -> Iterator[None]:
    """Serve the metrics for the length of a `with` block. If the port is taken, warn and go on."""
    # A run that is not shared should not wait for these imports.
    from shardfleet.views.metrics.reader import ServerReader
    from shardfleet.views.metrics.server import MetricsServer

    port = endpoint.ports["metrics"]
    with ExitStack() as stack:
        try:
            server = stack.enter_context(MetricsServer(bind, port))
        except UsageError as error:
            log.warning("%s Going on without them.", error.cause)
        else:
            reader = stack.enter_context(ServerReader(urls))
            stack.enter_context(server.serving(reader.read, lambda: True, token))
            address = f"http://{in_url(endpoint.addresses[0])}:{port}/metrics"
            print(f"Metrics are at {address}?token={token}", file=sys.stderr)  # a log would mask the token
        yield
