"""`knobs`: Triton's settings that libraries read, each with the value that describes this compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_tiles import settings
from torch_tiles.runtime.assembler import assembler_version

_SETTINGS = "torch_tiles is set up by the TORCH_TILES_ variables in docs/debugging.md"


class Knobs:
    """A knob that is given as a function is worked out when it is read."""

    def __init__(self, name: str, **values: object | Callable[[], object]) -> None:
        vars(self).update(_name=name, _values=values)

    def __getattr__(self, knob: str) -> Any:
        if knob.startswith("_") or knob not in self._values:
            raise AttributeError(f"there is no knob {knob!r} here; {_SETTINGS}")
        value = self._values[knob]
        return value() if callable(value) else value

    def __setattr__(self, knob: str, value: object) -> None:
        if value != getattr(self, knob):
            raise AttributeError(f"knobs.{self._name}.{knob} can only be read; {_SETTINGS}")


autotuning = Knobs("autotuning", cache=True, print=False)
cache = Knobs("cache", dir=lambda: str(settings.cache_dir()))
compilation = Knobs(
    "compilation",
    always_compile=False,
    allow_non_constexpr_globals=True,
    disable_line_info=False,
    dump_ir=lambda: settings.dump_dir() is not None,
    front_end_debugging=False,
    instrumentation_mode="",
    listener=None,
    override=False,
)
language = Knobs("language", default_fp_fusion=True, fp32_default=None)
nvidia = Knobs("nvidia", ptxas=Knobs("nvidia.ptxas", version=lambda: "{}.{}".format(*assembler_version())))
runtime = Knobs(
    "runtime",
    debug=False,
    interpret=False,
    override_arch=None,
    **dict.fromkeys(("jit_cache_hook", "jit_post_compile_hook", "launch_enter_hook", "launch_exit_hook")),
)
