"""Wraps a replica's public methods in codecs that take HTTP or gRPC requests from the ingress."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from actors import EncodingError
from actors.wire import ActorInterface, CalleeMethod, SignatureCodec
from runtime.model.serving import _decorators, _request
from runtime.model.serving._protobuf import find_rpc
from runtime.model.serving._request import APP_METHOD, GRPC_PREFIX, HTTP_PREFIX, BadBody, RawHeaders
from runtime.model.serving.json._codec import JsonCodec
from runtime.worker.serving._asgi import app_as_method
from runtime.worker.serving._grpc_streams import as_duplex_handler

Arguments: TypeAlias = tuple[Sequence[Any], dict[str, Any]]
Read: TypeAlias = Callable[[bytes, RawHeaders], Arguments]

# JSON allows these in a string, but a client that uses `str.splitlines` would end an event at them.
_LINE_BREAKS = [(each.encode(), b"\\u%04x" % ord(each)) for each in "\x85\u2028\u2029"]
# Only these charsets are decoded, so that a client cannot choose any of Python's codecs.
_LEGACY_CHARSET = re.compile(
    rb'charset="?(iso-8859-\d\d?|latin-?1|windows-125\d|shift_jis|euc-jp|euc-kr|gbk|gb2312|big5)',
    re.IGNORECASE,
)
_FIRST_FIELD = re.compile(rb"[\w%+.*~\[\]-]{1,1000}=")


def ingress_methods(interface: ActorInterface) -> dict[str, CalleeMethod]:
    """Return the methods that the ingress calls. They take raw bodies, so it needs no user's class."""
    endpoints = _decorators.public_methods(interface)
    methods = {HTTP_PREFIX + name: _http_method(interface, name) for name in endpoints}
    for path, name in _decorators.grpc_methods(interface).items():
        method, rpc = interface.method(name), find_rpc(interface, name, path)
        if rpc.takes_stream:
            method = replace(method, handler=as_duplex_handler(method.handler, rpc), duplex=True)
        methods[GRPC_PREFIX + path] = replace(
            method, codec=_RequestCodec(method, rpc.read, rpc.write, is_grpc=True)
        )
    if _decorators.app_method(interface) is not None:
        methods[APP_METHOD] = app_as_method(interface)
    # The access log tells the time that a request was queued from the time that it ran.
    return {name: replace(method, reports_wait=True) for name, method in methods.items()}


def _http_method(interface: ActorInterface, name: str) -> CalleeMethod:
    method, signature = interface.method(name), interface.signature(name, for_json=True)
    json = JsonCodec(method.label, signature, body_is_item=bool(method.handler.batching))
    handle_codec = SignatureCodec(method.label, signature)

    def read(body: bytes, headers: RawHeaders) -> Arguments:
        return json.decode_arguments(body if body.isascii() else _from_legacy_charset(body, headers), None)

    def read_raw(body: bytes, headers: RawHeaders) -> Arguments:
        [parameter] = signature.parameters.values()
        return ((), {parameter.name: body}) if parameter.kind is parameter.KEYWORD_ONLY else ((body,), {})

    def write(value: Any) -> bytes:
        return json.encode_result(value, None)

    def write_raw(value: Any) -> bytes:
        if type(value) is not bytes:
            handle_codec.encode_result(value, None)  # This raises an error that explains the wrong type.
        return bytes(value)

    def write_event(value: Any) -> bytes:
        line = write(value)
        if not line.isascii():
            for character, escape in _LINE_BREAKS:
                line = line.replace(character, escape)
        return b"data: %b\n\n" % line

    reader = read_raw if _decorators.takes_bytes(signature) else read
    writer = write_raw if _decorators.returns_bytes(signature) else write
    codec = _RequestCodec(method, reader, write_event if method.handler.stream else writer)
    return replace(method, codec=codec)


def _from_legacy_charset(body: bytes, headers: RawHeaders) -> bytes:
    if declared := _LEGACY_CHARSET.search(dict(headers).get(b"content-type", b"")):
        try:
            body.decode()  # Text that is valid UTF-8 is almost surely UTF-8, whatever the header says.
        except UnicodeDecodeError:
            with suppress(LookupError, UnicodeDecodeError):
                return body.decode(declared[1].decode()).encode()
    return body


def _is_form(body: bytes, headers: RawHeaders) -> bool:
    """The type alone says little, as curl calls every body a form."""
    content_type = dict(headers).get(b"content-type", b"").lower()
    return content_type.startswith(b"application/x-www-form-urlencoded") and bool(_FIRST_FIELD.match(body))


class _RequestCodec:
    """Reads a request and writes its reply. It also sets and clears `current_request`.

    It can do that because it runs in the handler's task, just before and just after the handler. A stream
    or a handler that raises leaves the request set, but the mailbox never reuses a task in that state.
    """

    def __init__(
        self, method: CalleeMethod, read: Read, write: Callable[[Any], bytes], is_grpc: bool = False
    ) -> None:
        self._is_grpc = is_grpc
        self._read = read
        self._write = write
        self._enters = method.handler.batching is None
        self._leaves = self._enters and not method.handler.stream

    def decode_arguments(self, data: bytes, context: object) -> Arguments:
        id, headers, body, client = _request.unpack_request(data)
        try:
            arguments = self._read(body, headers)
        except EncodingError as error:
            if _is_form(body, headers):
                raise _request.FormBody(_request.FORM_ADVICE) from None
            raise BadBody(error.problem, error.path) from None
        if self._enters:
            _request.enter_request(id, headers, client, self._is_grpc)
        return arguments

    def encode_result(self, value: Any, context: object) -> bytes:
        if self._leaves:
            _request.leave_request()
        return self._write(value)
