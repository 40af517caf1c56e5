"""Type annotations, reduced to the few kinds that the encoder and decoder have to tell apart."""

import builtins
import collections
import dataclasses
import inspect
import sys
import types
import typing
from collections import abc
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias, get_args, get_origin

import attrs

from actors._base.annotations import annotations_of
from actors._base.quick_dataclass import dataclass
from actors._base.source_imports import note_unresolved_annotation
from actors._values.packing import PLAIN_TYPES
from actors._values.references import ActorBase

Kind: TypeAlias = Literal[
    "any",
    "instance",  # of `cls`, with nothing inside to check
    "literal",  # `details` holds (type, value) pairs, because 1 == True
    "union",  # of `arguments`
    "collection",  # any number of `arguments[0]`
    "tuple",  # one of each of `arguments`
    "mapping",  # from `arguments[0]` to `arguments[1]`
    "typed_dict",
    "record",  # a dataclass, an attrs class, a named tuple or a pydantic model
    "ref",  # to an actor of class `cls`
    "array",  # whose items are of the NumPy scalar type `arguments[0]`
    "alias",  # for `target`, which is looked up late because it may lead back here
]

_COLLECTIONS = {
    *(list, set, frozenset, collections.deque),
    *(abc.Iterable, abc.Collection, abc.Reversible, abc.Container),
    *(abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet),
}
_MAPPINGS = {dict, collections.OrderedDict, collections.defaultdict, abc.Mapping, abc.MutableMapping}
_QUALIFIERS = {"Annotated", "Final", "Required", "NotRequired", "ReadOnly"}


@dataclass(frozen=True)
class Field:
    name: str
    shape: "TypeShape"
    required: bool
    keyword: str | None  # the constructor's parameter for it, if there is one


@dataclass(frozen=True)
class TypeShape:
    """A type annotation in a normal form. `Kind` says what each field means for each kind."""

    kind: Kind
    cls: Any = object
    arguments: tuple["TypeShape", ...] = ()
    details: tuple[Any, ...] = ()

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """The fields of a record or typed dict, in the order in which they were declared."""
        return tuple(_typed_dict_fields(self) if self.kind == "typed_dict" else _record_fields(self))

    @cached_property
    def target(self) -> "TypeShape":
        alias, module = self.details
        if isinstance(alias, str):
            return _Namespace(module).shape(alias)
        bindings = dict(zip(alias.__type_params__, self.arguments, strict=False))
        return _Namespace(module, bindings=bindings).shape(alias.__value__)

    @cached_property
    def is_model(self) -> bool:
        """Whether it is a pydantic model, which validates its own fields and has its own JSON form."""
        return self.kind == "record" and _is_model(self.cls)

    @cached_property
    def validates_itself(self) -> bool:
        """Whether it is a pydantic model or dataclass. Its annotations describe input, and not its values."""
        return self.kind == "record" and hasattr(self.cls, "__pydantic_validator__")

    @cached_property
    def named_scalars(self) -> frozenset[type]:
        """The plain types that the annotation names itself. `float | None` names two, though an int fits."""
        return PLAIN_TYPES & {member.cls for member in (self.arguments if self.kind == "union" else [self])}

    def admits(self, cls: type) -> bool:
        """Whether `cls` is acceptable here. The rules are those of `typing`, except that a bool is no int."""
        if self.cls in (int, float, complex):
            tower, cls = (int, float, complex), built_in_for(cls)
            return cls is not bool and issubclass(cls, tower[: tower.index(self.cls) + 1])
        # A type checker infers `Page[int]` for `Page(items=[1])`, but pydantic gives it the class `Page`.
        return issubclass(cls, self.cls) or built_in_for(cls) is self.cls or cls is generic_origin(self.cls)

    def __str__(self) -> str:
        match self.kind:
            case "any":
                return "Any"
            case "literal":
                return " or ".join(repr(value) for _, value in self.details)
            case "union":
                return " | ".join(map(str, self.arguments))
            case "ref":
                return f"a ref to {self.cls.__name__}"
            case "alias":
                return str(getattr(self.details[0], "__name__", self.details[0]))
        name = "None" if self.cls is types.NoneType else str(self.cls.__name__)
        if self.kind != "tuple" and all(argument == ANY for argument in self.arguments):
            return name
        more = ", ..." if self.kind == "collection" and self.cls is tuple else ""
        return f"{name}[{', '.join(map(str, self.arguments)) or '()'}{more}]"


ANY = TypeShape("any")


def shape_of(annotation: Any) -> TypeShape:
    """The shape of an annotation. What cannot be checked at run time counts as `Any`."""
    return _Namespace().shape(annotation)


@lru_cache(maxsize=1024)
def shape_of_class(cls: type) -> TypeShape:
    """The shape of a value's own class. It is cached, so that its fields are worked out only once."""
    return shape_of(cls)


def plain_types(shape: TypeShape) -> frozenset[type]:
    """The types that fit `shape` whatever their value, and that msgpack carries as they are."""
    if shape.kind == "union":
        return frozenset[type]().union(*map(plain_types, shape.arguments))
    if shape.kind in ("any", "instance"):
        return frozenset(filter(shape.admits, PLAIN_TYPES))
    return frozenset()


@dataclass(frozen=True)
class _Namespace:
    """The module and class in which an annotation was written, for resolving names and type variables."""

    module: str | None = None
    owner: type | None = None
    bindings: Mapping[Any, TypeShape] = dataclasses.field(default_factory=dict)
    expanding: frozenset[str] = frozenset()

    def shape(self, annotation: Any) -> TypeShape:
        if isinstance(annotation, typing.ForwardRef):
            scope = dataclasses.replace(self, module=annotation.__forward_module__ or self.module)
            return scope.shape(annotation.__forward_arg__)
        if isinstance(annotation, str):
            if annotation in self.expanding:
                return TypeShape("alias", details=(annotation, self.module))
            scope = dataclasses.replace(self, expanding=self.expanding | {annotation})
            return scope.shape(self.evaluate(annotation))
        if isinstance(annotation, typing.TypeVar):
            return self.bindings.get(annotation) or self._limit_of(annotation)
        if isinstance(annotation, typing.NewType):
            return self.shape(annotation.__supertype__)
        if annotation is None:
            return TypeShape("instance", types.NoneType)
        if annotation is typing.LiteralString:
            return TypeShape("instance", str)
        if annotation is typing.Self:
            return self.shape(self.owner or Any)

        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if _qualifier(annotation):
            return self.shape(arguments[0])
        if origin is Literal:
            return TypeShape("literal", details=tuple((type(value), value) for value in arguments))
        if origin is typing.Union or origin is types.UnionType:
            return self._union(arguments)
        if type(origin).__name__ == "TypeAliasType":
            return TypeShape("alias", object, self._shapes(arguments), (origin, origin.__module__))
        if not isinstance(origin, type) or origin in (Any, object, inspect.Parameter.empty):
            return ANY
        if origin is tuple:
            return self._tuple(annotation)
        return self._class(origin, arguments)

    def evaluate(self, text: str) -> Any:
        module_names = getattr(sys.modules.get(self.module or ""), "__dict__", {})

        def unresolved() -> Any:
            note_unresolved_annotation(module_names)
            return Any

        names = collections.defaultdict[str, Any](unresolved, vars(builtins))
        if self.owner is not None:
            names.update((name, item) for name, item in vars(self.owner).items() if isinstance(item, type))
        names.update(module_names)
        if self.owner is not None:
            names.update((item.__name__, item) for item in getattr(self.owner, "__type_params__", ()))
            names[self.owner.__name__] = self.owner
        try:
            return eval(text, {}, names)
        except Exception:  # an attribute of a name that exists only for type checkers
            return unresolved()

    def _shapes(self, annotations: tuple[Any, ...]) -> tuple[TypeShape, ...]:
        return tuple(map(self.shape, annotations))

    def _limit_of(self, variable: typing.TypeVar) -> TypeShape:
        scope = dataclasses.replace(self, module=variable.__module__)
        if variable.__constraints__:
            return scope._union(variable.__constraints__)
        return scope.shape(variable.__bound__ or Any)

    def _union(self, annotations: tuple[Any, ...]) -> TypeShape:
        members: list[TypeShape] = []
        for member in self._shapes(annotations):
            members += member.arguments if member.kind == "union" else [member]
        return TypeShape("union", arguments=tuple(members))

    def _tuple(self, annotation: Any) -> TypeShape:
        arguments = get_args(annotation)
        if arguments[1:] == (...,):
            return TypeShape("collection", tuple, self._shapes(arguments[:1]))
        variadic = any(
            get_origin(argument) is typing.Unpack or getattr(argument, "__unpacked__", False)
            for argument in arguments
        )
        if variadic or not hasattr(annotation, "__args__"):
            return TypeShape("collection", tuple, (ANY,))
        return TypeShape("tuple", tuple, self._shapes(arguments))

    def _class(self, cls: type, arguments: tuple[Any, ...]) -> TypeShape:
        if issubclass(cls, ActorBase):
            return TypeShape("ref", cls)
        if is_array(cls):
            scalar_types = get_args(arguments[1]) if len(arguments) == 2 else ()
            return TypeShape("array", cls, self._shapes(scalar_types) or (ANY,))
        shapes = self._shapes(arguments)
        if cls in _COLLECTIONS:
            return TypeShape("collection", cls, shapes or (ANY,))
        if cls in _MAPPINGS or cls is collections.Counter:
            return TypeShape("mapping", cls, (*shapes, ANY, ANY)[:2])
        if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
            return TypeShape("typed_dict", cls, shapes)
        if dataclasses.is_dataclass(cls) or attrs.has(cls) or _is_named_tuple(cls) or _is_model(cls):
            return TypeShape("record", cls, shapes)
        try:
            issubclass(int, cls)
        except TypeError:  # a protocol that cannot be checked at run time
            return ANY
        return TypeShape("instance", cls)


def _qualifier(annotation: Any) -> str | None:
    # Compare names, so that the qualifiers from typing_extensions count too.
    origin = get_origin(annotation)
    name = getattr(origin, "__name__", None)
    return name if name in _QUALIFIERS and origin.__module__.startswith("typing") else None


def is_array(cls: type) -> bool:
    return cls is getattr(sys.modules.get("numpy"), "ndarray", None)


def built_in_for(cls: type) -> type:
    """The built-in class that a NumPy scalar's class stands for. Any other class stands for itself."""
    if cls.__module__ == "numpy" and not issubclass(cls, (numpy := sys.modules["numpy"]).timedelta64):
        kinds = {numpy.bool_: bool, numpy.integer: int, numpy.floating: float, numpy.complexfloating: complex}
        return next((built_in for kind, built_in in kinds.items() if issubclass(cls, kind)), cls)
    return cls


def generic_origin(cls: Any) -> Any:
    """For a pydantic model such as `Page[int]`, return `Page`. Otherwise return None."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin")


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_field_defaults")


def _is_model(cls: type) -> bool:
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    # Version 1 has no `model_construct`.
    return base is not None and hasattr(base, "model_construct") and issubclass(cls, base)


def _scopes(cls: type, arguments: tuple[TypeShape, ...]) -> Iterator[_Namespace]:
    """Yield the namespace of a class and of each of its bases, with their type variables bound."""
    bindings = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
    scope = _Namespace(cls.__module__, cls, bindings)
    yield scope
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if isinstance(origin := get_origin(base) or base, type):
            yield from _scopes(origin, tuple(map(scope.shape, get_args(base))))


def _record_fields(shape: TypeShape) -> Iterator[Field]:
    cls = shape.cls
    scopes = {scope.owner: scope for scope in _scopes(cls, shape.arguments)}

    def declared(name: str, fallback: Any = Any) -> TypeShape:
        for base in cls.__mro__:
            if name in (annotations := annotations_of(base)):
                return scopes.get(base, scopes[cls]).shape(annotations[name])
        return scopes[cls].shape(fallback)

    if shape.is_model:
        # A model's annotations describe its input, such as `EmailStr`, and not the values that it holds.
        for name, info in cls.model_fields.items():
            yield Field(name, ANY, info.is_required(), name)
        for name in "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__":
            yield Field(name, ANY, False, None)
    elif _is_named_tuple(cls):
        for name in cls._fields:
            yield Field(name, declared(name), name not in cls._field_defaults, name)
    elif attrs.has(cls):
        for attribute in attrs.fields(cls):
            required = attribute.init and attribute.default is attrs.NOTHING
            keyword = attribute.alias if attribute.init else None
            yield Field(attribute.name, declared(attribute.name, attribute.type or Any), required, keyword)
    else:
        for field in dataclasses.fields(cls):
            has_default = not (field.default is field.default_factory is dataclasses.MISSING)
            keyword = field.name if field.init else None
            yield Field(field.name, declared(field.name), field.init and not has_default, keyword)


def _typed_dict_fields(shape: TypeShape) -> Iterator[Field]:
    # A TypedDict copies its bases' annotations, so the last scope that has one is where it was written.
    scopes = [(scope, annotations_of(scope.owner)) for scope in _scopes(shape.cls, shape.arguments)]
    for name, annotation in scopes[0][1].items():
        scope = [each for each, declared in scopes if name in declared and declared[name] == annotation][-1]
        # `__required_keys__` misses `Required` and `NotRequired` inside a quoted annotation.
        evaluated = annotation
        if isinstance(annotation, typing.ForwardRef):
            evaluated = scope.evaluate(annotation.__forward_arg__)
        required = {"Required": True, "NotRequired": False}.get(
            _qualifier(evaluated) or "", name in shape.cls.__required_keys__
        )
        yield Field(name, scope.shape(annotation), required, name)
