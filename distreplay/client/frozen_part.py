"""The frozen part of a served policy's file, which an actor fetches and stores only once.

Protobuf merges messages that are written one after another. So a model with frozen weights is served as a first field
that has the graph with those weights, followed by all the rest. Any other ONNX file begins with its `ir_version`.
"""

_GRAPH = b"\x3a"  # in protobuf's encoding: ModelProto.graph, whose length follows
_LENGTH_BYTES = 5  # at most


def frozen_part(file: bytes) -> memoryview:
    """The first bytes of a policy's file that stay the same as it is trained. Empty if it has no frozen weights."""
    length = 0
    if file.startswith(_GRAPH):
        for index, byte in enumerate(file[1 : 1 + _LENGTH_BYTES]):
            length |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return memoryview(file)[: 2 + index + length]
    return memoryview(b"")
