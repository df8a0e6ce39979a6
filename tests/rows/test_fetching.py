"""The files that rows name, from a real HTTP server on loopback."""

import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shardfleet import ShardfleetError
from shardfleet.host.ports import free_port
from shardfleet.storage import addresses
from tests.rows.helpers import jsonl, through


@pytest.fixture
def web():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.strip("/").partition("?")[0]
            server.asked[name].append((time.monotonic(), dict(self.headers)))
            is_first, body = len(server.asked[name]) == 1, name.encode()
            status, headers = {
                "gone": (404, {}),
                "busy": (429, {"Retry-After": "1"}) if is_first else (200, {}),
                "moved": (302, {"Location": "/a.jpg"}),
                "loop": (302, {"Location": "/loop"}),
                "to-ftp": (302, {"Location": "ftp://127.0.0.1/a"}),
                "cut": (200, {"Content-Length": "99"} if is_first else {}),
                "large": (200, {"Content-Length": "5000"}),
            }.get(name, (200, {}))
            self.send_response_only(status)
            for header in ({"Content-Length": len(body), "Set-Cookie": "who=me"} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = defaultdict(list), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetched(folder, urls, **fetch):
    paths = []

    def handler(row):
        paths.append(row["file"])
        return {"got": row["file"].read_text(), "name": row["file"].name}

    table = jsonl(folder / "in.jsonl", [{"url": url} for url in urls])
    result = through(handler, table, table={"file": "{url}"}, fetch=fetch, max_failed_rows="100%")
    result.paths = paths
    return result


def test_urls_are_fetched_with_retries_and_dead_ones_are_failed_rows(tmp_path, web, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    names = ["a.jpg?sig=1", "busy", "moved", "cut", "gone?sig=secret", "large", "loop", "to-ftp"]
    urls = [*(f"{web.url}/{name}" for name in names), f"http://127.0.0.1:{free_port()}/x", ""]
    result = fetched(tmp_path, urls, retries=1, max_size=1000)
    assert [row["got"] for row in result.rows] == ["a.jpg", "busy", "a.jpg", "cut"]
    assert result.rows[0]["name"] == "a.jpg" and not any(path.exists() for path in result.paths)
    causes = [
        "/gone: it answers 404",
        "max_size",
        "redirects too often",
        "not an http",
        "ConnectError",
        "is empty",
    ]
    assert [row for row, _ in result.failed_rows] == [f"in.jsonl, line {n}" for n in range(5, 11)]
    assert all(cause in error for cause, (_, error) in zip(causes, result.failed_rows, strict=True))
    (first, _), (second, _), *_ = web.asked["busy"]
    assert second - first >= 1 and len(web.asked["gone"]) == 1
    sent = {name.lower() for requests in web.asked.values() for _, headers in requests for name in headers}
    assert sent.isdisjoint({"authorization", "cookie"})


def test_fetches_that_all_fail_are_an_outage(tmp_path):
    with pytest.raises(ShardfleetError, match="not left out as a bad row") as caught:
        fetched(tmp_path, [f"http://127.0.0.1:{free_port()}/x" for _ in range(3)], retries=0)
    assert caught.value.kind == "storage"


def test_a_path_starts_at_the_tables_folder_and_its_file_is_left_alone(tmp_path):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.wav").write_text("A")
    result = fetched(tmp_path, ["clips/a.wav", "clips/b.wav"])
    assert [row["got"] for row in result.rows] == ["A"] and result.paths[0].exists()
    assert f"{tmp_path}/clips/b.wav is missing" in result.failed_rows[0][1]


@pytest.mark.parametrize(
    "host",
    ["169.254.169.254", "2852039166", "0xa9.0xfe.0.1", "169.254.1.1.", "[fe80::1%25eth0]", "[::ffff:169.254.0.1]",
     "[fd00:ec2::254]", "example.org@169.254.0.9:80"],
)  # fmt: skip
def test_link_local_addresses_are_refused_however_they_are_spelt(host):
    assert "link-local" in addresses.refusal(f"http://{host}/latest")


def test_a_name_is_judged_by_every_address_that_it_has():
    assert addresses.refusal("https://example.org/a", ["203.0.113.7", "127.0.0.1"]) is None
    assert "link-local" in addresses.refusal("https://example.org/a", ["203.0.113.7", "169.254.0.1"])
    assert "not an http" in addresses.refusal("file:///etc/passwd")


def test_retry_after_is_seconds_or_a_date():
    waits = [addresses.retry_after(text, 0) for text in ("7", "Thu, 01 Jan 1970 00:01:00 GMT", "soon", None)]
    assert waits == [7, 60, None, None]
