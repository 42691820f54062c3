"""Storing once what both XNNPACK and the program's own ops read, such as a table that is tied to a head.

A ``.pte`` file is a program and then its segments. The first holds all of the program's constants, and each of
XNNPACK's has a segment with a name. The runtime finds a segment by its offset alone, so one may lie inside another.
"""

import struct
from typing import Any

_SEGMENTS_AT, _THEIR_SIZE_AT = 24, 32  # In the file's header.
_ALIGNMENT = 128

# The slots of fields in ExecuTorch's program.fbs. It has no public reader that tells where in the file they are.
_SEGMENTS, _CONSTANT_SEGMENT, _NAMED_DATA = 12, 14, 18  # Of Program.
_OFFSET, _SIZE = 4, 6  # Of DataSegment.
_SEGMENT_INDEX = _OFFSETS = 6  # Of NamedData, and of SubsegmentOffsets.


def without_copies(content: bytes) -> bytes:
    from flatbuffers.number_types import Uint32Flags, Uint64Flags
    from flatbuffers.table import Table

    program = Table(content, *struct.unpack_from("<I", content))

    def tables(slot: int) -> list[Any]:
        places = range(program.VectorLen(field)) if (field := program.Offset(slot)) else ()
        return [Table(content, program.Indirect(program.Vector(field) + 4 * place)) for place in places]

    if not (named := {entry.GetSlot(_SEGMENT_INDEX, 0, Uint32Flags) for entry in tables(_NAMED_DATA)}):
        return content
    constants = Table(content, program.Indirect(program.Pos + program.Offset(_CONSTANT_SEGMENT)))
    places = constants.GetVectorAsNumpy(Uint64Flags, constants.Offset(_OFFSETS)).tolist()
    (start,) = struct.unpack_from("<Q", content, _SEGMENTS_AT)
    head, body = bytearray(content[:start]), bytearray()
    for index, segment in enumerate(tables(_SEGMENTS)):
        before, size = (segment.GetSlot(slot, 0, Uint64Flags) for slot in (_OFFSET, _SIZE))
        data = memoryview(content)[start + before :][:size]
        offset = next((place for place in places if index in named and body.startswith(data, place)), None)
        if offset is None:
            offset = len(body) + -len(body) % _ALIGNMENT
            body += bytes(offset - len(body)) + data
        if offset != before:
            struct.pack_into("<Q", head, segment.Pos + segment.Offset(_OFFSET), offset)
    struct.pack_into("<Q", head, _THEIR_SIZE_AT, len(body))
    return bytes(head + body)
