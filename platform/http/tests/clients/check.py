"""Checks the http_server example with Python's http.client: check.py URL CERTIFICATE."""

import json
import ssl
import sys
from collections.abc import Iterable
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import urlsplit


def main(url: str, certificate: str) -> None:
    target = urlsplit(url)
    connection = HTTPConnection(target.netloc, timeout=30)
    if target.scheme == "https":
        context = ssl.create_default_context(cafile=certificate)
        connection = HTTPSConnection(target.netloc, timeout=30, context=context)

    def ask(
        method: str, path: str, body: bytes | Iterable[bytes] | None = None
    ) -> tuple[int, bytes]:
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.status, response.read()

    assert ask("GET", "/plaintext") == (200, b"Hello, World!")
    first_socket = connection.sock
    assert ask("HEAD", "/plaintext") == (200, b"")
    assert ask("GET", "/greet/Zo%C3%AB") == (200, "Hello, Zoë!".encode())
    assert json.loads(ask("GET", "/fanout")[1]) == {"sum": 6}
    large = bytes(range(256)) * 4000
    assert ask("POST", "/echo", large) == (200, large)
    assert ask("POST", "/shout", iter([b"in ", b"chunks"])) == (200, b"IN CHUNKS")
    assert ask("GET", "/countdown") == (200, b"data: 3\n\ndata: 2\n\ndata: 1\n\n")
    assert ask("PUT", "/plaintext", b"unread")[0] == 405
    assert json.loads(ask("GET", "/nowhere")[1])["status"] == 404
    assert connection.sock is first_socket, "the connection was not kept"
    assert ask("POST", "/echo", large * 4)[0] == 413


if __name__ == "__main__":
    main(*sys.argv[1:])
