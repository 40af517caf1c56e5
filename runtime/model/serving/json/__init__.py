"""JSON for HTTP endpoints: the bodies of requests, the replies, and the schemas of both.

Replicas read and write the JSON, and the client that deploys a class makes its schemas.
Start with `_codec.py`. docs/reference/values.md lists the JSON form of each type.

msgspec only checks large bodies (see `_outline`). It does not build or write the values, because its rules
differ from the documented ones. For example, it refuses `3.0` for an int, a lone surrogate in a string and
a union of two dataclasses, and it ignores unknown fields in a dataclass.
"""
