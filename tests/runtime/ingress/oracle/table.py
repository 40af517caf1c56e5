"""What clients do. Each row runs against uvicorn and against the ingress."""

from dataclasses import dataclass


@dataclass
class Noted:
    """Wait until the app has noted this."""

    entry: str


@dataclass
class Read:
    """Wait until this has come from the server."""

    data: bytes


LEAVE, RESET, HALF_CLOSE, OPEN_GATE = "leave", "reset", "half close", "open the gate"


def head(line, *headers, version="1.1"):
    """`@` stands for the route."""
    method, path = line.split()
    lines = [f"{method} @{path} HTTP/{version}", "Host: h", "X-Case: CASE", *headers, "", ""]
    return "\r\n".join(lines).encode("latin-1")


def post(path, data, *headers):
    return head(f"POST {path}", f"Content-Length: {len(data)}", *headers) + data


def get(path, *headers):
    return head(f"GET {path}", *headers)


CHUNKED, EXPECT = "Transfer-Encoding: chunked", "Expect: 100-continue"
FORWARDED = "X-Forwarded-For: 203.0.113.9", "X-Forwarded-Proto: https"
MEGABYTES = b"0123456789" * 300_000
FORM = b'--b\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\ndata\r\n--b--\r\n'
_PLAIN_SCRIPTS = (
    "ok chunks own-chunking large headers close 204 204-body 304-body 304-length too-long too-short late-end "
    "unfinished only-head fail-in-body two-heads receive-after-reply"
)

HTTP = {
    **{f"reply: {name}": [get(f"/raw/{name}")] for name in _PLAIN_SCRIPTS.split()},
    **{f"HEAD: {name}": [head(f"HEAD /raw/{name}")] for name in ("ok", "chunks", "too-short", "large")},
    "headers come before the body": [
        get("/raw/head-first"),
        Read(b"\r\n\r\n"),
        Noted("at the gate"),
        OPEN_GATE,
    ],
    "HTTP/1.0": [head("GET /raw/ok", version="1.0")],
    "HTTP/1.0 with a streamed reply": [head("GET /raw/chunks", "Connection: keep-alive", version="1.0")],
    "Connection: close": [get("/raw/ok", "Connection: close")],
    "an encoded path": [get("/raw/ok/a%2Fb/%C3%AB/%FF/../;x//?q=%20&q=+&%")],
    "odd headers": [
        get("/raw/ok", "X-A: 1", "x-a: 2", "Cookie: a", "Cookie: b", "X-E:", "X-L: \xe9 ", "X_U: 1")
    ],
    "forwarded": [get("/raw/ok", *FORWARDED)],
    "another method": [head("PROPFIND /raw/ok")],
    "an empty body": [post("/raw/ok", b"")],
    "a small body": [post("/raw/ok", b"abc")],
    "a large body": [post("/raw/ok", MEGABYTES)],
    "a GET with a body": [get("/raw/ok", "Content-Length: 3") + b"abc"],
    "a body in two parts": [head("POST /raw/ok", "Content-Length: 2") + b"a", Noted("first chunk"), b"b"],
    "a chunked body": [head("POST /raw/ok", CHUNKED) + b"1;x=y\r\na\r\n2\r\nbc\r\n0\r\n\r\n"],
    "a large chunked body": [
        head("POST /raw/ok", CHUNKED),
        b"%x\r\n%b\r\n0\r\n\r\n" % (len(MEGABYTES), MEGABYTES),
    ],
    "a broken chunk": [head("POST /raw/ok", CHUNKED) + b"1\r\na\r\n", Noted("first chunk"), b"zz\r\n"],
    "a body longer than its length": [
        head("POST /raw/ok", "Content-Length: 1"),
        Noted(""),
        b"a",
        Read(b"ok"),
        b"?\r\n",
    ],
    "two lengths": [head("POST /raw/ok", "Content-Length: 1", "Content-Length: 2"), Read(b"400")],
    "a length and chunks": [head("POST /raw/ok", "Content-Length: 1", CHUNKED), Read(b"400")],
    "both ways at once": [head("POST /raw/echo", CHUNKED), b"3\r\none\r\n", Read(b"one"), b"0\r\n\r\n"],
    "100-continue": [head("POST /raw/ok", EXPECT, "Content-Length: 1"), Read(b"100 Continue"), b"a"],
    "100-continue, refused": [head("POST /raw/refuse", EXPECT, "Content-Length: 1"), Read(b"401"), b"a"],
    "an early reply": [head("POST /raw/unread", "Content-Length: 3000000"), Read(b"ok"), MEGABYTES],
    "pipelining": [post("/raw/ok", b"a") + get("/raw/chunks") + post("/raw/ok", b"bc"), Read(b"0\r\n\r\n")],
    "leaving at once": [post("/raw/await-departure", b"a"), LEAVE],
    "leaving before the body": [head("POST /raw/ok", "Content-Length: 9"), Noted(""), LEAVE],
    "leaving in the body": [head("POST /raw/ok", "Content-Length: 9") + b"a", Noted("first chunk"), LEAVE],
    "leaving before the reply": [get("/raw/await-departure"), Noted("http.request"), LEAVE],
    "leaving after a large body": [post("/raw/await-departure", MEGABYTES), Noted("http.request"), LEAVE],
    "leaving after a medium body": [
        post("/raw/await-departure", b"a" * 99_000),
        Noted("http.request"),
        LEAVE,
    ],
    "a reset before the reply": [get("/raw/await-departure"), Noted("http.request"), RESET],
    "a half close": [get("/raw/await-departure"), Noted("http.request"), HALF_CLOSE],
    "leaving in the reply": [get("/raw/stream-until-departure"), Read(b"1\r\na\r\n"), LEAVE],
    "FastAPI: the client": [get("/fastapi/who/", *FORWARDED)],
    "FastAPI: a redirect": [get("/fastapi/who", *FORWARDED)],
    "FastAPI: JSON": [post("/fastapi/json", b"[1]", "Content-Type: application/json")],
    "FastAPI: bad JSON": [post("/fastapi/json", b"[1", "Content-Type: application/json")],
    "FastAPI: 204 with a body": [head("DELETE /fastapi/null")],
    "FastAPI: 304 with a body": [get("/fastapi/same")],
    "FastAPI: an error": [get("/fastapi/fail", "Connection: close")],
    "FastAPI: leaving between debit and credit": [post("/fastapi/pay", b""), Noted("debit"), LEAVE],
    "FastAPI: a background task": [
        post("/fastapi/later", b""),
        Read(b"null"),
        LEAVE,
        Noted("at the gate"),
        OPEN_GATE,
    ],
    "Starlette: an upload": [post("/starlette/upload", MEGABYTES)],
    "Starlette: leaving an upload": [
        head("POST /starlette/upload", CHUNKED) + b"1\r\na\r\n",
        Noted("first chunk"),
        LEAVE,
    ],
    "Starlette: leaving a stream": [get("/starlette/ticks"), Read(b"tick\n\r\n"), LEAVE],
    "Django: a form": [post("/django/form/", FORM, "Content-Type: multipart/form-data; boundary=b")],
    "Django: a large body": [post("/django/size/", MEGABYTES)],
    "Django: a redirect": [get("/django/form")],
    "Django: a stream": [get("/django/lines/")],
    "Django: an error": [get("/django/fail/")],
    "Django: leaving": [get("/django/slow/"), Noted("waiting"), LEAVE],
}


def exchange(*messages):
    def talk(socket, client):
        replies = []
        for message in messages:
            socket.send(message)
            replies.append(socket.recv())
        return replies

    return talk


def listen(socket, client):
    return list(socket)


def ping(socket, client):
    return socket.ping(b"there?").wait(10)


def close_with_reason(socket, client):
    socket.close(4000, "zoë")


def vanish(socket, client):
    socket.close_socket()


def send_too_much(socket, client):
    """Only the frame's head is sent, so that the server has nothing unread when it closes."""
    socket.socket.sendall(b"\x82\xff" + (16 * 1024**2 + 1).to_bytes(8) + b"mask")
    socket.recv()


def send_bad_text(socket, client):
    socket.send(b"\xff", text=True)
    socket.recv()


def send_and_leave(socket, client):
    client.wait_for("at the gate")
    socket.socket.sendall(b"\x81\x81\0\0\0\0a\x81\x81\0\0\0\0b\x88\x82\0\0\0\0\x03\xe8")
    list(socket)
    client.open_gate()


_PLAIN_SOCKETS = "close plain-close refuse deny return fail send-after-close"

SOCKETS = {
    **{name: (f"/raw/ws-{name}", listen) for name in _PLAIN_SOCKETS.split()},
    "text and bytes": ("/raw/ws-echo/%C3%AB?a=%20", exchange("zoë", b"\0\xff", "", b"")),
    "fragments": ("/raw/ws-echo", exchange(["a", "b"], [b"c", b"d"])),
    "a large message": ("/raw/ws-echo", exchange(MEGABYTES, "after")),
    "a subprotocol": ("/raw/ws-protocol", exchange("a")),
    "a ping": ("/raw/ws-echo", ping),
    "the client's close code": ("/raw/ws-echo", close_with_reason),
    "a client that vanishes": ("/raw/ws-echo", vanish),
    "a message over the limit": ("/raw/ws-echo", send_too_much),
    "text that is not UTF-8": ("/raw/ws-echo", send_bad_text),
    "sending to a client that left": ("/raw/ws-send-after-departure", close_with_reason),
    "messages before a close": ("/raw/ws-backlog", send_and_leave),
    "FastAPI": ("/fastapi/socket", exchange("1", '"a"')),
    "FastAPI: no such route": ("/fastapi/nothing", listen),
}
