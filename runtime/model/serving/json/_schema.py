"""Describes annotations in JSON Schema, to match the JSON that `JsonCodec` reads and writes."""

import re
import sys
from collections.abc import Iterable
from enum import Enum, Flag
from typing import Any, TypeAlias

from actors import EncodingError
from actors.wire import TypeShape, registration_of
from runtime.model.serving.json._scalars import inherited_form
from runtime.model.serving.json._writing import to_json

Schema: TypeAlias = dict[str, Any]

_NUMPY_KINDS = {"bool_": "boolean", "integer": "integer", "floating": "number"}


class Schemas:
    """Makes the schemas of one document. A named type goes in `components`, so it can refer to itself."""

    def __init__(self, components: dict[str, Schema]) -> None:
        self.components = components
        self._names: dict[TypeShape, str] = {}

    def of(self, shape: TypeShape) -> Schema:
        if registration_of(shape.cls):
            return {}  # The user's `to_wire` may give any JSON.
        match shape.kind:
            case "instance":
                return _instance(shape.cls)
            case "literal":
                return _choice(value for _, value in shape.details)
            case "union":
                return {"anyOf": [self.of(member) for member in shape.arguments]}
            case "collection":
                return {"type": "array", "items": self.of(shape.arguments[0])}
            case "tuple":
                return self._tuple(shape.arguments)
            case "mapping":
                return {"type": "object", "additionalProperties": self.of(shape.arguments[1])}
            case "array":
                return {"type": "array", "items": {"anyOf": [self.of(shape.arguments[0]), {"type": "array"}]}}
            case "record" | "typed_dict" | "alias":
                return {"$ref": f"#/components/schemas/{self._names.get(shape) or self._define(shape)}"}
        return {}

    def _define(self, shape: TypeShape) -> str:
        name = stem = re.sub(r"[^A-Za-z0-9_]+", "_", str(shape)).strip("_") or "Type"
        count = 1
        while name in self.components:
            name = f"{stem}{(count := count + 1)}"
        self._names[shape], self.components[name] = name, {}
        if shape.is_model:
            self.components[name] = self._model(shape.cls, name)
        else:
            self.components[name] = self.of(shape.target) if shape.kind == "alias" else self._record(shape)
        return name

    def _model(self, cls: Any, name: str) -> Schema:
        try:
            schema: Schema = cls.model_json_schema(ref_template=f"#/components/schemas/{name}.{{model}}")
        except (TypeError, RuntimeError):  # The model has a field that pydantic cannot describe.
            return {}
        self.components.update({f"{name}.{key}": each for key, each in schema.pop("$defs", {}).items()})
        return schema

    def _tuple(self, members: Iterable[TypeShape]) -> Schema:
        items = [self.of(member) for member in members]
        size = {"type": "array", "minItems": len(items), "maxItems": len(items)}
        return size | {"prefixItems": items} if items else size

    def _record(self, shape: TypeShape) -> Schema:
        if issubclass(shape.cls, tuple):
            return self._tuple(field.shape for field in shape.fields)
        properties = {
            field.name: self.of(field.shape) | ({} if field.keyword else {"readOnly": True})
            for field in shape.fields
        }
        return object_of(properties, [field.name for field in shape.fields if field.required])


def object_of(properties: dict[str, Schema], required: list[str], others: Schema | bool = False) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}


def _instance(cls: type) -> Schema:
    if issubclass(cls, Enum):
        return {"type": "integer"} if issubclass(cls, Flag) else _choice(cls)
    if numpy := sys.modules.get("numpy"):
        for kind, name in _NUMPY_KINDS.items():
            if issubclass(cls, getattr(numpy, kind)):
                return {"type": name}
    return form.schema if (form := inherited_form(cls)) else {}


def _choice(options: Iterable[Any]) -> Schema:
    try:
        return {"enum": [to_json(option) for option in options]}
    except EncodingError:
        return {}
