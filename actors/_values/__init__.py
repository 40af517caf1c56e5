"""The codec: it turns values and exceptions into bytes and back, and checks them against annotations.

It runs at both ends of every call, and does no I/O. Start with `codec.py`. `shapes.py` reads annotations,
`encoding.py` and `decoding.py` convert values to trees of plain data, and `packing.py` applies msgpack.
"""
