"""The types that pydantic gives to fields. A model itself is a record: see `models.py`."""

from typing import Any

import pydantic
import pydantic_core

from actors._values.classes import class_named, name_to_send
from actors._values.formats import Format
from actors._values.mismatches import Mismatch, Unsendable, brief

_networks = vars(pydantic.networks)


def _family(base: type, unwrap: Any) -> Format:
    """The format of a class and its subclasses, whose constructors take the one value that `unwrap` gives."""

    def split(value: Any) -> tuple[str, Any]:
        # A field's options can give a URL that its class alone would not. Pydantic then copies the model.
        if type(value)(inner := unwrap(value)) != value:
            raise Unsendable(f"this {type(value).__name__}")
        return name_to_send(type(value)), inner

    def join(name: str, inner: Any) -> Any:
        cls = class_named(name)
        if cls is None or not issubclass(cls, base):
            raise Mismatch(f"the receiver has not imported {brief(name)}", "Import it at both ends.")
        make: Any = cls
        return make(inner)

    name = f"{base.__module__.partition('.')[0]}.{base.__name__}"
    return Format(name, base, split, join, subclasses=True)


def _reveal(secret: Any) -> Any:
    return secret.get_secret_value()


def _split_zone(zone: Any) -> tuple[int]:
    return (int(zone.utcoffset(None).total_seconds()),)


def _join_zone(seconds: int) -> Any:
    # Only recent versions let a program construct one.
    hours, minutes = divmod(abs(seconds) // 60, 60)
    text = f"00:00{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}"
    return pydantic_core.SchemaValidator({"type": "time"}).validate_python(text).tzinfo


_URLS = pydantic_core.Url, pydantic_core.MultiHostUrl
_URL_WRAPPERS = [_networks[name] for name in ("_BaseUrl", "_BaseMultiHostUrl") if name in _networks]

FORMATS = (
    *(_family(cls, str) for cls in (*_URLS, *_URL_WRAPPERS)),
    *(_family(cls, _reveal) for cls in (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)),
    _family(pydantic.ByteSize, int),
    Format("NameEmail", pydantic.NameEmail, lambda value: (value.name, value.email), pydantic.NameEmail),
    Format("TzInfo", pydantic_core.TzInfo, _split_zone, _join_zone),
)
