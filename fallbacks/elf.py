"""Recognises a cached library or cubin that was cut short. Loading one would crash the process."""

from __future__ import annotations

import struct

# Of a 64-bit header: the offsets of the tables of segments and of sections, then each one's entry size and count.
_TABLES = struct.Struct("<32xQQ6xHHHH")


def is_whole(image: bytes) -> bool:
    """One of the two tables ends the file."""
    if len(image) < _TABLES.size or not image.startswith(b"\x7fELF"):
        return False
    segments, sections, segment_bytes, segment_count, section_bytes, section_count = _TABLES.unpack_from(image)
    return len(image) >= max(segments + segment_bytes * segment_count, sections + section_bytes * section_count)
