"""Keeps a wrong body cheap to refuse when it is for a pydantic model. Both parts read its core schema.

A model's annotations do not say what it accepts, since aliases and validators change that.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypedDict, Union, cast

_SCALARS = {
    "none",
    "bool",
    "int",
    "float",
    "str",
    "bytes",
    "date",
    "time",
    "datetime",
    "timedelta",
    "uuid",
    "url",
}
_COLLECTIONS = {"list", "set", "frozenset", "tuple", "dict"}
_DEEPEST = 6


class AnyScalar:
    """Stands for a type that takes no array and no object. pydantic converts between the other types."""


def is_stand_in(cls: type) -> bool:
    return hasattr(cls, "__is_open__")


def is_open(cls: type) -> bool:
    """Whether this stands for an object that may have fields other than its own."""
    return getattr(cls, "__is_open__", False)


@lru_cache(maxsize=256)
def stand_in_for(model: Any) -> Any:
    """Return a plain annotation that admits at least all the JSON that `model` does."""
    return _StandIns().of(model.__pydantic_core_schema__, {}, 0) if _reads_json_as_usual(model) else Any


@lru_cache(maxsize=256)
def quick_validator(model: Any) -> Callable[[str], Any]:
    """Like `model_validate_json`, but it does not go on to build an error for each of a million items."""
    from pydantic_core import SchemaValidator

    if not _reads_json_as_usual(model):
        return model.model_validate_json  # type: ignore[no-any-return]
    schema = _failing_fast(model.__pydantic_core_schema__)
    nodes = [schema, *schema.get("definitions", ())]
    for node in nodes:
        if "schema" in node and node.get("cls") is not model:
            nodes.append(node["schema"])
    config = next((node.get("config") for node in nodes if node.get("cls") is model), None)
    try:
        return SchemaValidator(schema, config, _use_prebuilt=False).validate_json
    except TypeError:  # An older pydantic has no such argument.
        return model.model_validate_json  # type: ignore[no-any-return]


def _reads_json_as_usual(model: Any) -> bool:
    return str(model.model_validate_json.__module__).startswith("pydantic.")


def _failing_fast(node: Any) -> Any:
    if type(node) is list:
        return [_failing_fast(each) for each in node]
    # A wrap validator may look at every error, for example to drop the items that are wrong.
    if type(node) is not dict or node.get("type") == "function-wrap":
        return node
    kind = node.get("type")
    own_data = ("default", "metadata", "expected", "serialization") if type(kind) is str else ()
    copy = {key: value if key in own_data else _failing_fast(value) for key, value in node.items()}
    return copy | {"fail_fast": True} if type(kind) is str and kind in _COLLECTIONS else copy


class _StandIns:
    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._made: dict[tuple[int, int], Any] = {}

    def of(self, schema: Any, config: Any, depth: int) -> Any:
        if (key := (id(schema), depth)) not in self._made:
            self._made[key] = Any  # For a type that leads straight back to itself.
            if depth < _DEEPEST:
                self._made[key] = self._make(schema, schema.get("config", config), depth)
        return self._made[key]

    def _make(self, schema: Any, config: Any, depth: int) -> Any:
        kind = schema["type"]
        if kind in _SCALARS or (kind == "literal" and all(type(each) is str for each in schema["expected"])):
            return AnyScalar
        match kind:
            case "definitions":
                self._definitions |= {each["ref"]: each for each in schema["definitions"]}
                return self.of(schema["schema"], config, depth)
            case "definition-ref":
                return self.of(self._definitions[schema["schema_ref"]], config, depth)
            case "model" | "dataclass" | "default" | "function-after":
                if not schema.get("custom_init") and schema.get("on_error", "raise") == "raise":
                    return self.of(schema["schema"], config, depth)
            case "nullable":
                return Union[self.of(schema["schema"], config, depth), None]  # noqa: UP007
            case "union" | "tagged-union":
                choices = schema["choices"].values() if kind == "tagged-union" else schema["choices"]
                members = (each[0] if type(each) is tuple else each for each in choices)
                return Union[tuple(self.of(each, config, depth) for each in members)]  # noqa: UP007
            case "json-or-python":
                return self.of(schema["json_schema"], config, depth)
            case "list" | "set" | "frozenset" if "items_schema" in schema:
                return list[self.of(schema["items_schema"], config, depth + 1)]  # type: ignore[misc]
            case "tuple" if items := schema["items_schema"]:
                return list[Union[tuple(self.of(each, config, depth + 1) for each in items)]]  # type: ignore[misc]  # noqa: UP007
            case "dict" if "values_schema" in schema:
                return dict[str, self.of(schema["values_schema"], config, depth + 1)]  # type: ignore[misc]
            case "model-fields" | "typed-dict":
                return self._object(schema, schema["fields"], config, depth)
            case "dataclass-args":
                fields = {each["name"]: each for each in schema["fields"] if each.get("init", True)}
                return self._object(schema, fields, config, depth)
        return Any

    def _object(self, schema: Any, fields: dict[str, Any], config: Any, depth: int) -> Any:
        """A field's first key is the one that pydantic always reads, if it is there."""
        checked = {}
        for name, field in fields.items():
            key = field.get("validation_alias", name) if config.get("validate_by_alias", True) else name
            if type(key) is str and key.isidentifier():
                checked[key] = self.of(field["schema"], config, depth + 1)
        name = schema.get("model_name") or schema.get("dataclass_name") or "an object"
        record = cast(Any, TypedDict)(name, checked, total=False)
        extra = schema.get("extra_behavior") or config.get("extra_fields_behavior")
        has_aliases = any("validation_alias" in each for each in fields.values())
        record.__is_open__ = extra != "forbid" or has_aliases or len(checked) < len(schema["fields"])
        return record


AnyScalar.__name__ = "a number, string or boolean"
