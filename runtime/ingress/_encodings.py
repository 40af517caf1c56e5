"""How the body of a request to an endpoint is wrapped: compression is undone, and forms are refused."""

import asyncio
import io
import zlib

from runtime.ingress._exchange import HttpExchange
from runtime.ingress._failures import Failure
from runtime.model.serving._request import FORM_ADVICE, RawHeaders, pack_request

_WINDOW_BITS = {b"gzip": zlib.MAX_WBITS + 16, b"x-gzip": zlib.MAX_WBITS + 16, b"deflate": zlib.MAX_WBITS}
_READ_STEP, _WRITE_STEP = 16 * 1024, 256 * 1024
_CODING_HEADERS = b"content-encoding", b"transfer-encoding"


async def read_request(exchange: HttpExchange) -> bytes:
    """Read and pack a request for an endpoint, with its body as the sender meant it."""
    caller, found = exchange.caller, exchange.caller.found
    if found.get(b"content-type", b"")[:10].lower() == b"multipart/" and b"=" in found[b"content-type"]:
        raise Failure(415, FORM_ADVICE)
    coding = (
        _coding(caller.headers) if b"content-encoding" in found or b"transfer-encoding" in found else None
    )
    body = await exchange.read_body()
    if coding is not None:
        try:
            body = await _inflate(exchange, body, _WINDOW_BITS[coding])
        except zlib.error as error:
            raise Failure(422, f"the body is not {coding.decode()} data: {error}") from None
        kept = [each for each in caller.headers if each[0] not in (*_CODING_HEADERS, b"content-length")]
        caller.headers = [*kept, (b"content-length", b"%d" % len(body))]
    return pack_request(caller.request_id, caller.headers, body, caller.client)


def _coding(headers: RawHeaders) -> bytes | None:
    listed = b",".join(value for name, value in headers if name in _CODING_HEADERS).lower().split(b",")
    codings = [each for each in map(bytes.strip, listed) if each not in (b"", b"identity", b"chunked")]
    if len(codings) > 1 or (codings and codings[0] not in _WINDOW_BITS):
        problem = "the body's encoding is not supported; send it plain, or as gzip or deflate"
        raise Failure(415, problem, headers=[(b"accept-encoding", b"gzip, deflate")])
    return codings[0] if codings else None


async def _inflate(exchange: HttpExchange, packed: bytes, window_bits: int) -> bytes:
    """Work in small steps, so that other requests go on, and so that the limits hold all the way."""
    source, body = io.BytesIO(packed), io.BytesIO()
    while source.tell() < len(packed):  # A gzip file may have several members.
        member = zlib.decompressobj(window_bits)
        while not member.eof:
            step = member.unconsumed_tail or source.read(_READ_STEP)
            if not body.write(chunk := member.decompress(step, _WRITE_STEP)) and not step:
                raise zlib.error("it ends too soon")
            await exchange.hold_upload(len(chunk), body.tell())
            await asyncio.sleep(0)
        source.seek(-len(member.unused_data), io.SEEK_CUR)
    return body.getvalue()
