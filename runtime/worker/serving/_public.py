"""In a replica: the forms of its public methods that the ingress calls."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from actors import EncodingError
from actors.wire import ActorInterface, CalleeMethod, SignatureCodec
from runtime.model.serving._decorators import (
    app_method,
    grpc_methods,
    public_methods,
    returns_bytes,
    takes_bytes,
)
from runtime.model.serving._json import JsonCodec
from runtime.model.serving._protobuf import find_rpc
from runtime.model.serving._request import (
    APP_METHOD,
    GRPC_PREFIX,
    HTTP_PREFIX,
    BadBody,
    RawHeaders,
    enter_request,
    leave_request,
    unpack_request,
)
from runtime.worker.serving._asgi import app_as_method

Arguments: TypeAlias = tuple[Sequence[Any], dict[str, Any]]

# Allowed in a JSON string, and taken for the end of a line by clients that use `str.splitlines`.
_LINE_BREAKS = [(each.encode(), b"\\u%04x" % ord(each)) for each in "\x85\u2028\u2029"]
# A list, so that a client cannot pick from all of Python's codecs.
_LEGACY_CHARSET = re.compile(
    rb'charset="?(iso-8859-\d\d?|latin-?1|windows-125\d|shift_jis|euc-jp|euc-kr|gbk|gb2312|big5)',
    re.IGNORECASE,
)


def ingress_methods(interface: ActorInterface) -> dict[str, CalleeMethod]:
    """The ingress passes bodies through, so that it never needs the user's classes."""
    methods = {HTTP_PREFIX + name: _http_method(interface, name) for name in public_methods(interface)}
    for path, name in grpc_methods(interface).items():
        method, rpc = interface.method(name), find_rpc(interface, name, path)
        methods[GRPC_PREFIX + path] = replace(method, codec=_RequestCodec(method, rpc.read, rpc.write))
    if app_method(interface) is not None:
        methods[APP_METHOD] = app_as_method(interface)
    return methods


def _http_method(interface: ActorInterface, name: str) -> CalleeMethod:
    method, signature = interface.method(name), interface.signature(name)
    json = JsonCodec(method.label, signature, body_is_item=bool(method.handler.batching))
    wire = SignatureCodec(method.label, signature)

    def read(body: bytes, headers: RawHeaders) -> Arguments:
        return json.decode_arguments(body if body.isascii() else _from_legacy_charset(body, headers), None)

    def read_raw(body: bytes, headers: RawHeaders) -> Arguments:
        [parameter] = signature.parameters.values()
        return ((), {parameter.name: body}) if parameter.kind is parameter.KEYWORD_ONLY else ((body,), {})

    def write(value: Any) -> bytes:
        return json.encode_result(value, None)

    def write_raw(value: Any) -> bytes:
        if type(value) is not bytes:
            wire.encode_result(value, None)  # for its account of what is wrong
        return bytes(value)

    def write_event(value: Any) -> bytes:
        line = write(value)
        if not line.isascii():
            for character, escape in _LINE_BREAKS:
                line = line.replace(character, escape)
        return b"data: %b\n\n" % line

    writer = write_event if method.handler.stream else write_raw if returns_bytes(signature) else write
    return replace(method, codec=_RequestCodec(method, read_raw if takes_bytes(signature) else read, writer))


def _from_legacy_charset(body: bytes, headers: RawHeaders) -> bytes:
    if declared := _LEGACY_CHARSET.search(dict(headers).get(b"content-type", b"")):
        try:
            body.decode()  # Text that reads as UTF-8 almost surely is, whatever its label.
        except UnicodeDecodeError:
            with suppress(LookupError, UnicodeDecodeError):
                return body.decode(declared[1].decode()).encode()
    return body


class _RequestCodec:
    """Also keeps `current_request`, as it runs in the handler's task just before and just after it.

    The mailbox gives up a task whose context has changed, which covers streams and handlers that raise.
    """

    def __init__(
        self,
        method: CalleeMethod,
        read: Callable[[bytes, RawHeaders], Arguments],
        write: Callable[[Any], bytes],
    ) -> None:
        self._read = read
        self._write = write
        self._enters = method.handler.batching is None
        self._leaves = self._enters and not method.handler.stream

    def decode_arguments(self, data: bytes, context: object) -> Arguments:
        id, headers, body, _ = unpack_request(data)
        try:
            arguments = self._read(body, headers)
        except EncodingError as error:
            raise BadBody(error.problem, error.path) from None
        if self._enters:
            enter_request(id, headers)
        return arguments

    def encode_result(self, value: Any, context: object) -> bytes:
        if self._leaves:
            leave_request()
        return self._write(value)
