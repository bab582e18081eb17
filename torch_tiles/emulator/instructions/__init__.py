"""The rows of the instruction table, by family. Branches, exits and calls are lowered by the parser."""

from torch_tiles.emulator.instructions import (  # noqa: F401
    access,
    arithmetic,
    atomic,
    barrier,
    bulk_copy,
    compare,
    convert,
    host,
    integer,
    matrix,
    mbarrier,
    warp,
    warpgroup,
)
