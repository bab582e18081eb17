"""Source lines for PTX's `.file` and `.loc` directives, which profilers and the emulator's faults show."""

from __future__ import annotations

import os
import re

from llvmlite import ir as ll

from torch_tiles.codegen.llvm import I32
from torch_tiles.errors import Location

_UNQUOTABLE = re.compile(r'["\x00-\x1f\ud800-\udfff]')  # the assembler's strings have no escape for these
_WARN_ON_CONFLICT = 2
_METADATA_VERSION = 3


class LineTable:
    def __init__(self, builder: ll.IRBuilder, first: Location | None) -> None:
        self._builder, self._module = builder, builder.module
        self._lines: dict[Location, ll.DIValue] = {}
        self._scope = None
        if first is None:
            return
        add, file = self._module.add_debug_info, self._file(first)
        kind = {"language": ll.DIToken("DW_LANG_Python"), "emissionKind": ll.DIToken("DebugDirectivesOnly")}
        unit = add("DICompileUnit", {"file": file, "isOptimized": True, **kind}, is_distinct=True)
        signature = add("DISubroutineType", {"types": self._module.add_metadata([])})
        described = {"name": builder.function.name, "file": file, "line": first.line, "type": signature, "unit": unit}
        self._scope = add("DISubprogram", {**described, "spFlags": ll.DIToken("DISPFlagDefinition")}, is_distinct=True)
        builder.function.set_metadata("dbg", self._scope)
        self._module.add_named_metadata("llvm.dbg.cu", unit)
        version = [I32(_WARN_ON_CONFLICT), "Debug Info Version", I32(_METADATA_VERSION)]
        self._module.add_named_metadata("llvm.module.flags", version)
        self.point_at(first)

    def _file(self, location: Location) -> ll.DIValue:
        directory, name = os.path.split(_UNQUOTABLE.sub("_", location.file))
        return self._module.add_debug_info("DIFile", {"filename": name, "directory": directory})

    def point_at(self, location: Location | None) -> None:
        """What is emitted next belongs to this line."""
        if location is None or self._scope is None:
            return
        if location not in self._lines:
            add = self._module.add_debug_info
            scope = add("DILexicalBlockFile", {"scope": self._scope, "file": self._file(location), "discriminator": 0})
            self._lines[location] = add("DILocation", {"line": location.line, "scope": scope})
        self._builder.debug_metadata = self._lines[location]
