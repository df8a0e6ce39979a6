"""The monitor's HTTP endpoints: /metrics and /healthz."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus

from shardfleet.views.http import NO_TOKEN, HttpServer, Request, Response
from shardfleet.views.metrics.exporter import CONTENT_TYPE, Reading, exposition


class MetricsServer(HttpServer):
    def __init__(self, address: str, port: int) -> None:
        super().__init__(address, port, "metrics")

    def serving(
        self, read: Callable[[], Reading], healthy: Callable[[], bool], token: str | None = None
    ) -> AbstractContextManager[None]:
        def answer(request: Request) -> Response:
            if token is not None and not request.has_token(token):
                return NO_TOKEN
            if request.path == "/metrics":
                return Response(HTTPStatus.OK, exposition(read(), monitor_healthy=healthy()), CONTENT_TYPE)
            if request.path != "/healthz":
                return Response(HTTPStatus.NOT_FOUND, b"There are /metrics and /healthz.\n")
            if healthy():  # also while a server is down: restarting the monitor would not mend that
                return Response(HTTPStatus.OK, b"ok\n")
            return Response(HTTPStatus.SERVICE_UNAVAILABLE, b"The monitor's passes have stopped.\n")

        return self.answering(answer)
