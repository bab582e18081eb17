"""The errors that users see, and the source locations they point at."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Location:
    """A span on one line of a kernel, and the call that its function was inlined at."""

    file: str
    line: int
    function: str
    column: int = 0
    end_column: int = 0
    caller: Location | None = None

    def render(self) -> str:
        """Show the chain of calls, outermost first, each with its span underlined."""
        lines = [self.caller.render()] if self.caller else []
        lines.append(f"  {os.path.basename(self.file)}:{self.line}, in {self.function}")
        if text := linecache.getline(self.file, self.line).rstrip():
            indent = len(text) - len(text.lstrip())
            lines.append(f"    {text[indent:]}")
            if (width := min(self.end_column, len(text)) - self.column) > 0:
                lines.append("    " + " " * (self.column - indent) + "^" * width)
        return "\n".join(lines)


class CompilationError(Exception):
    """A kernel or a graph that cannot be compiled."""

    def __init__(self, message: str, location: Location | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.location, self.hint = message, location, hint

    @property
    def error_message(self) -> str:
        """Triton's name for the message alone."""
        return self.message

    def __str__(self) -> str:
        lines = [self.message]
        if self.location:
            lines.append(self.location.render())
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


class ResourceError(CompilationError):
    """A configuration that needs more shared memory, registers or threads than the target has."""


class LaunchError(RuntimeError):
    """A launch with wrong arguments, or one that the driver refused."""


class KernelFault(RuntimeError):
    """Something a running kernel must not do, caught by the emulator or on the CPU."""


class PackageError(RuntimeError):
    """A program that cannot be packaged, or a saved one that cannot be loaded."""
