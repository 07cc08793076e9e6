"""What a cubin, which is an ELF file, says of its kernels and variables."""

import functools
from typing import Any

import numpy

from kernelcup.cuda.record.callbacks import NativeCaller

SYMBOL_TABLE, RELOCATIONS_WITH_ADDEND, RELOCATIONS = 2, 4, 9
OBJECT_TYPES = (1, 13)
VARIABLE_SECTIONS = (b".nv.global", b".nv.global.init", b".nv.constant3")
# The compiler gives such names to its own constants, such as the text of an assertion.
UNNAMED = (b"$", b"__unnamed")

_SECTION = numpy.dtype([
    ("name", "<u4"), ("type", "<u4"), ("flags", "<u8"), ("address", "<u8"), ("offset", "<u8"),
    ("size", "<u8"), ("link", "<u4"), ("info", "<u4"), ("alignment", "<u8"), ("entry_size", "<u8"),
])  # fmt: skip
_SYMBOL = numpy.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("value", "<u8"), ("size", "<u8")]
)


class Cubin:
    """It is parsed with NumPy, since a library's cubin can have tens of thousands of symbols."""

    def __init__(self, content: bytes, loader: NativeCaller) -> None:
        self.content, self.loader = content, loader

    def has_kernel(self, name: bytes) -> bool:
        return b".text." + name + b"\0" in self._section_names

    @functools.cached_property
    def variables(self) -> list[bytes]:
        """The variables that the host may have set, without those that the loader fills with an address."""
        (table,) = self._sections[self._sections["type"] == SYMBOL_TABLE]
        symbols = numpy.frombuffer(self._bytes_of(table), _SYMBOL)
        names, found = self._bytes_of(self._sections[table["link"]]), []
        is_object = numpy.isin(symbols["info"] & 0xF, OBJECT_TYPES) & (symbols["size"] > 0)
        for symbol in symbols[is_object & (symbols["section"] < len(self._sections))]:
            name = _text_at(names, symbol["name"])
            section = _text_at(self._section_names, self._sections[symbol["section"]]["name"])
            if section in VARIABLE_SECTIONS and not (name.startswith(UNNAMED) or self._is_relocated(symbol)):
                found.append(name)
        return found

    def _is_relocated(self, symbol: Any) -> bool:
        is_list = numpy.isin(self._sections["type"], (RELOCATIONS, RELOCATIONS_WITH_ADDEND))
        for section in self._sections[is_list & (self._sections["info"] == symbol["section"])]:
            offsets = numpy.frombuffer(self._bytes_of(section), "<u8")[:: int(section["entry_size"]) // 8]
            if ((offsets >= symbol["value"]) & (offsets < symbol["value"] + symbol["size"])).any():
                return True
        return False

    @functools.cached_property
    def _sections(self) -> Any:
        offset, count = self._header_field(0x28, 8), self._header_field(0x3C, 2)
        # A count that the header cannot hold is kept in the first section.
        count = count or int(numpy.frombuffer(self.content, _SECTION, 1, offset)[0]["size"])
        return numpy.frombuffer(self.content, _SECTION, count, offset)

    @functools.cached_property
    def _section_names(self) -> bytes:
        return self._bytes_of(self._sections[self._header_field(0x3E, 2)])

    def _header_field(self, offset: int, nbytes: int) -> int:
        return int.from_bytes(self.content[offset : offset + nbytes], "little")

    def _bytes_of(self, section: Any) -> bytes:
        return self.content[section["offset"] : section["offset"] + section["size"]]


def _text_at(table: bytes, offset: int) -> bytes:
    return table[offset : table.index(0, offset)]
