"""Describes a deployment's endpoints in an OpenAPI 3.1 document."""

import inspect
import json
from typing import Any

from actors.wire import ActorInterface, shape_of
from runtime.model.serving._decorators import public_methods, returns_bytes, takes_bytes
from runtime.model.serving.json._schema import Schema, Schemas, object_of

_RAW = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_TEXT = {"type": "string"}
_ERROR = object_of(
    {"error": _TEXT, "status": {"type": "integer"}, "request_id": _TEXT, "field": _TEXT},
    ["error", "status", "request_id"],
    others=True,
)
_KEY = {"name": "key", "in": "path", "required": True, "schema": _TEXT}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "For 24 hours, a request that repeats this value gets the first one's reply",
    "schema": _TEXT,
}


def describe_api(interface: ActorInterface, route: str, version: str | None, *, guarded: bool) -> str:
    cls, schemas = interface.cls, Schemas({"IngressError": _ERROR})
    prefix = route.rstrip("/") + ("/{key}" if interface.options.keyed else "")
    document: dict[str, Any] = {
        "openapi": "3.1.0",
        "info": {"title": cls.__name__, "version": str(version or 0), **_description(cls)},
        "paths": {
            f"{prefix}/{name}": {"post": _operation(interface, name, schemas)}
            for name in public_methods(interface)
        },
        "components": {"schemas": schemas.components},
    }
    if guarded:
        document["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"bearer": []}]
    return json.dumps(document, separators=(",", ":"))


def _operation(interface: ActorInterface, name: str, schemas: Schemas) -> dict[str, Any]:
    handler, signature = interface.handlers[name], interface.signature(name, for_json=True)
    if takes_bytes(signature):
        body: dict[str, Any] = {"content": _RAW}
    elif handler.batching:
        [item] = signature.parameters.values()
        body = {"required": True, "content": _json(schemas.of(shape_of(item.annotation)))}
    else:
        arguments = _arguments(signature, schemas)
        body = {"required": bool(arguments["required"]), "content": _json(arguments)}

    result = schemas.of(shape_of(signature.return_annotation))
    if handler.stream:
        description = "Events whose data is one item each, as JSON"
        content: dict[str, Any] = {"text/event-stream": {"schema": result}}
    else:
        description = "The result"
        content = _RAW if returns_bytes(signature) else _json(result)
    failure = {"description": "A failure", "content": _json({"$ref": "#/components/schemas/IngressError"})}
    return {
        "operationId": name,
        **_description(handler.function),
        **(
            {"parameters": [_KEY] if handler.readonly else [_KEY, _IDEMPOTENCY_KEY]}
            if interface.options.keyed
            else {}
        ),
        "requestBody": body,
        "responses": {"200": {"description": description, "content": content}, "default": failure},
    }


def _arguments(signature: inspect.Signature, schemas: Schemas) -> Schema:
    properties, required = {}, []
    others: Schema | bool = False
    for name, parameter in signature.parameters.items():
        schema = schemas.of(shape_of(parameter.annotation))
        if parameter.kind is parameter.VAR_KEYWORD:
            others = schema
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            properties[name] = schema
            if parameter.default is parameter.empty:
                required.append(name)
    return object_of(properties, required, others)


def _json(schema: Schema) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _description(documented: object) -> dict[str, str]:
    return {"description": inspect.cleandoc(documented.__doc__)} if documented.__doc__ else {}
