"""Takes an HTTP request to the ASGI app of a deployment, and writes the app's reply. It runs on asyncio."""

import asyncio

import msgpack

from actors.wire import CallerMethod
from runtime.ingress._bridge import Bridge, PassThrough
from runtime.ingress._exchange import HttpExchange
from runtime.ingress._routes import Served
from runtime.model.serving._request import APP_METHOD, pack_request

_APP = CallerMethod(APP_METHOD, PassThrough(), stream=True)
_APP_READ = CallerMethod(APP_METHOD, PassThrough(), stream=True, idempotent=True)
_SCOPE_KEYS = ("http_version", "method", "scheme", "path", "raw_path", "query_string", "client", "server")


async def run_app(bridge: Bridge, exchange: HttpExchange, served: Served) -> None:
    caller, seconds = exchange.caller, served.exposure.request_timeout
    scope = {key: exchange.scope[key] for key in _SCOPE_KEYS} | {"root_path": served.prefix}
    # HTTP itself says that these are safe to repeat.
    message = _APP_READ if scope["method"] in ("GET", "HEAD", "OPTIONS") else _APP
    async with asyncio.timeout(seconds) as timeout:
        payload = pack_request(caller.request_id, caller.headers, await exchange.read_body(), scope)
        with bridge.open_stream(served.target(caller.key), message, payload) as parts:
            async for part in parts:
                timeout.reschedule(asyncio.get_running_loop().time() + seconds)
                head, body, complete = msgpack.unpackb(part, use_list=False)
                if head is not None:
                    status, headers = head
                    await exchange.start(status, [each for each in headers if each[0] != b"x-request-id"])
                await (exchange.finish if complete else exchange.write)(body)
                if complete:
                    timeout.reschedule(None)  # The app may go on, with tasks that follow its reply.
