"""Recognises a cached library or cubin that was cut short. Loading one would crash the process."""

from __future__ import annotations

import struct

# Of a 64-bit little-endian header: where the tables of segments and sections start, then their entry sizes and counts.
_TABLES = struct.Struct("<32xQQ6xHHHH")


def is_whole(image: bytes) -> bool:
    """One of the two tables ends the file. Another system's format is taken on trust."""
    if len(image) < _TABLES.size:
        return False
    if not image.startswith(b"\x7fELF\x02\x01"):
        return True
    segments, sections, segment_bytes, segment_count, section_bytes, section_count = _TABLES.unpack_from(image)
    return len(image) >= max(segments + segment_bytes * segment_count, sections + section_bytes * section_count)
