"""The program of a worker process: IR in on standard input, PTX out on standard output, until it fails or idles."""

import os
import pickle
import select
import sys
import types
from pathlib import Path

_IDLE_SECONDS = 60


def main() -> None:
    # The package's own __init__ imports PyTorch, which takes seconds and which code generation does without.
    package = sys.modules["torch_tiles"] = types.ModuleType("torch_tiles")
    package.__path__ = [str(Path(__file__).parent.parent)]
    from torch_tiles.codegen import nvptx
    from torch_tiles.codegen.nvptx.libdevice import PATH_VARIABLE

    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
        function, arch, libdevice = pickle.load(sys.stdin.buffer)
        os.environ[PATH_VARIABLE] = str(libdevice or "")
        pickle.dump(nvptx.compile_function(function, arch), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
