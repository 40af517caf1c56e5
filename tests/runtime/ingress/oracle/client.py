"""Plays a row of the table against one server, and records what both sides saw."""

import json
import re
import socket
import struct
from contextlib import suppress

from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.runtime.ingress.oracle import table
from tests.runtime.ingress.support import until

_VARYING = "date", "server", "x-request-id", "sec-websocket-accept"
_VARYING_LINE = re.compile(rb"(?im)^(%b): .*\n" % "|".join(_VARYING).encode())
ROOT = "/uvi"
"""Every route has this length, so that replies which name it have the same length too."""


class Client:
    def __init__(self, http, route, case):
        """uvicorn adds its root path to each request's, so its `route` is empty."""
        self._http, self._route, self._case = http, route, case
        self._address = http.base_url.host, http.base_url.port

    def journal(self, action="journal"):
        reply = self._http.get(f"{self._route}/{action}", headers={"x-case": self._case})
        text = reply.raise_for_status().text.replace(self._route or ROOT, ROOT)
        text = re.sub(r"(?<=sec-websocket-key', b')[^']+|(?<=127.0.0.1:)\d+", "", text)
        return json.loads(text)

    def wait_for(self, entry):
        until(lambda: any(str(each).startswith(entry) for each in self.journal()))

    def open_gate(self):
        self.journal("open")

    def play(self, steps):
        """Return all that the server sent, and the app's events. A last request tests the connection."""
        received = b""
        with socket.create_connection(self._address, timeout=20) as connection:
            for step in steps:
                if isinstance(step, bytes):
                    connection.sendall(self._fill(step))
                elif isinstance(step, table.Noted):
                    self.wait_for(step.entry)
                elif isinstance(step, table.Read):
                    while step.data not in _VARYING_LINE.sub(b"", received):
                        received += (data := connection.recv(1 << 20))
                        assert data, received
                else:
                    self._act(connection, step)
            if connection.fileno() >= 0:
                last = table.get("/raw/unread", "Connection: close").replace(b"CASE", b"last")
                with suppress(BrokenPipeError, ConnectionResetError):
                    connection.sendall(self._fill(last))
                with suppress(ConnectionResetError):
                    while data := connection.recv(1 << 20):
                        received += data
        received = _VARYING_LINE.sub(b"", received).replace((self._route or ROOT).encode(), ROOT.encode())
        return received, self._final_journal(ran=not received.startswith(b"HTTP/1.1 400"))

    def talk(self, path, function):
        url, seen = "ws://{}:{}{}{}".format(*self._address, self._route, path), {}
        headers = {"x-case": self._case, "x-forwarded-proto": "https"}
        try:
            with connect(
                url,
                additional_headers=headers,
                subprotocols=["a", "b"],
                max_size=None,
                compression=None,
                proxy=None,
            ) as websocket:
                response = websocket.response
                with suppress(ConnectionClosed):
                    seen["result"] = function(websocket, self)
            seen["close"] = websocket.close_code, websocket.close_reason
        except InvalidStatus as refusal:
            response = refusal.response
        seen["headers"] = [each for each in response.headers.raw_items() if each[0].lower() not in _VARYING]
        return seen | {"status": response.status_code, "body": response.body}, self._final_journal(ran=True)

    def _final_journal(self, ran):
        def is_final():
            journal = self.journal()
            return (journal or not ran) and journal.count("end") == sum("asgi" in each for each in journal)

        until(is_final)
        return self.journal()

    def _fill(self, data):
        return data.replace(b" @", b" " + self._route.encode()).replace(b"CASE", self._case.encode())

    def _act(self, connection, action):
        if action == table.OPEN_GATE:
            self.open_gate()
        elif action == table.HALF_CLOSE:
            connection.shutdown(socket.SHUT_WR)
        else:
            if action == table.RESET:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.close()
