"""Reaching into the network namespaces of `tests.storms.hosts`. A host of None is the test's own loopback."""

import ctypes
import selectors
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

_CLONE_NEWNET = 0x40000000


def socket_in(host):
    """A socket belongs for good to the namespace of the thread that made it."""

    def make():
        if host is not None:
            with open(f"/run/netns/{host.namespace}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
        return socket.socket()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(make).result()


def request_from(host, address, port, method, path):
    """Return the status and the body."""
    with closing(HTTPConnection(address, port)) as connection:
        connection.sock = socket_in(host)
        connection.sock.settimeout(60)
        connection.sock.connect((address, port))
        connection.request(method, path)
        with connection.getresponse() as response:
            return response.status, response.read()


@contextmanager
def open_tunnel(near, far, far_address, *, listen_at="127.0.0.1"):
    """Yield a port of `near`, whose connections `far` passes on to `far_address`."""
    finished = threading.Event()

    def relay(client, *_):
        with socket_in(far) as server, selectors.DefaultSelector() as selector, suppress(OSError):
            server.connect(far_address)
            selector.register(client, selectors.EVENT_READ, server)
            selector.register(server, selectors.EVENT_READ, client)
            while not finished.is_set():
                for key, _ in selector.select(0.1):
                    if not (data := key.fileobj.recv(65536)):
                        return
                    key.data.sendall(data)

    with socketserver.ThreadingTCPServer((listen_at, 0), relay, bind_and_activate=False) as tunnel:
        tunnel.socket.close()
        tunnel.socket = socket_in(near)
        tunnel.server_bind()
        tunnel.server_activate()
        thread = threading.Thread(target=tunnel.serve_forever, args=(0.1,))
        thread.start()
        try:
            yield tunnel.server_address[1]
        finally:
            finished.set()
            tunnel.shutdown()
            thread.join()
