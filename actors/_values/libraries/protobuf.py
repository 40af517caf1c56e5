"""Protocol Buffers messages, in their own encoding. The receiver finds the class by the message's name."""

import importlib
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message

from actors._values.classes import class_named, name_to_send
from actors._values.formats import Format
from actors._values.mismatches import Mismatch, brief

_WELL_KNOWN = ("any", "descriptor", "duration", "empty", "field_mask", "struct", "timestamp", "wrappers")


def _split(message: Message) -> tuple[Any, ...]:
    data = memoryview(message.SerializePartialToString())
    return name_to_send(type(message)), message.DESCRIPTOR.full_name, data


def _join(class_name: str, full_name: str, data: memoryview) -> Message:
    cls = class_named(class_name)
    # A nested message's class does not know where it is defined.
    if cls is None or not issubclass(cls, Message) or cls.DESCRIPTOR.full_name != full_name:
        cls = _generated_class(full_name)
    return cls.FromString(bytes(data))


def _generated_class(full_name: str) -> type[Message]:
    if full_name.startswith("google.protobuf."):
        for name in _WELL_KNOWN:
            importlib.import_module(f"google.protobuf.{name}_pb2")
    try:
        return message_factory.GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(full_name))
    except KeyError:
        problem = f"the receiver has not imported the protobuf message {brief(full_name)}"
        raise Mismatch(problem, "Import its _pb2 module at both ends.") from None


FORMATS = (Format("Message", Message, _split, _join, subclasses=True),)
