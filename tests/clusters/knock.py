"""Ask each of a test node's ports for data, with no credentials, and print all that comes back."""

import socket
import ssl
import sys
from contextlib import suppress

REQUESTS = (b"INFO\r\n", b"KEYS *\r\n", b"GET /metrics HTTP/1.0\r\n\r\n", b"GET / HTTP/1.0\r\n\r\n")
trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE

node, *ports = sys.argv[1:]
for port in ports:
    for request in REQUESTS:
        for tls in (False, True):
            with socket.create_connection((node, int(port)), timeout=1) as link, suppress(OSError):
                talk = trusting.wrap_socket(link) if tls else link
                talk.sendall(request)
                print(talk.makefile("rb").readline(200))
