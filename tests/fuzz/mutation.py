"""Changes to an input that leave it well-formed msgpack or JSON, which changing its bytes seldom does."""

import copy
import json
from contextlib import suppress

import msgpack
from websockets.frames import BINARY, Frame

_NUMBERS = [0, 1, -1, 2, 64, 255, 2**31, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, -0.0, 1e308, float("nan")]
_TEXTS = ["", "a", "\0", "../a", "1e999999999", "sNaN", "1/0", "O", "U0", "M8", "(2,)i1", "9" * 5000]
_ODD_VALUES = [None, True, [], {}, [[]], *_NUMBERS, *_TEXTS]
_ODD_BYTES = [b"", b"\xc0", bytes(8), msgpack.Timestamp(0), msgpack.ExtType(0, b"\x7f" * 2000)]
_TAGS = [msgpack.ExtType(code, b"") for code in range(1, 33)]


def mutate_json(data, random):
    return json.dumps(_mutate(json.loads(data), random, _ODD_VALUES)).encode()


def mutate_msgpack(data, random):
    odd = random.choice([_ODD_VALUES, _ODD_VALUES, _ODD_BYTES, _TAGS])
    return msgpack.packb(_mutate(msgpack.unpackb(data), random, odd))


def mutate_framed(data, random):
    """A WebSocket frame of msgpack, as a server sends it."""
    body = data[4:] if data[1:2] == b"\x7e" else data[2:]
    return Frame(BINARY, mutate_msgpack(body, random)).serialize(mask=False)


def _mutate(tree, random, odd_values):
    places = list(_places(root := [tree]))
    (holder, key), (other_holder, other_key) = random.choices(places, k=2)
    new = copy.deepcopy(random.choice([other_holder[other_key], *random.choices(odd_values, k=2)]))
    action = random.randrange(6)
    if isinstance(holder[key], bytes) and action < 4:
        with suppress(ValueError):  # Payloads are msgpack within msgpack.
            new = mutate_msgpack(holder[key], random)
    elif action == 0 and holder is not root:
        del holder[key]
        return root[0]
    elif action == 1 and isinstance(holder, list):
        holder.insert(key, None)
    elif action == 2:
        new = holder[key]
        for _ in range(random.choice([1, 1, 99, 101])):
            new = [new]
    holder[key] = new
    return root[0]


def _places(tree):
    for key in range(len(tree)) if type(tree) is list else tree if type(tree) is dict else ():
        yield tree, key
        yield from _places(tree[key])
