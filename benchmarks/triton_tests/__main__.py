"""Run Triton's own language tests against this compiler, on a GPU, and count the failures by their cause.

conda-forge's package has the tests and their helpers. They need scipy.

    micromamba create -y -p triton-3.6 -c conda-forge --no-deps triton=3.6.0
    python -m benchmarks.triton_tests triton-3.6 -n 15

Other arguments go to pytest.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.triton_tests import PREFIX_VARIABLE

_TESTS = "etc/conda/test-files/triton/1/python/test/unit/language"
_ONLY_THE_COUNTS = "-q", "-rN", "--tb=no", "--disable-warnings"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", type=Path, help="the environment that holds conda-forge's triton")
    arguments, for_pytest = parser.parse_known_args()
    prefix, here = arguments.prefix.resolve(), Path(__file__).resolve().parent
    if not (prefix / _TESTS).is_dir():
        parser.error(f"{prefix} has no {_TESTS}")
    path = [here / "path", here.parents[1], *map(os.path.abspath, sys.path)]
    environment = os.environ | {PREFIX_VARIABLE: str(prefix), "PYTHONPATH": os.pathsep.join(map(str, path))}
    # The empty configuration keeps this project's own from applying, if the environment lies inside its folder.
    command = [sys.executable, "-m", "pytest", "-c", os.devnull, "--rootdir=.", f"--confcutdir={prefix}"]
    command += ["-p", "benchmarks.triton_tests.plugin", "--continue-on-collection-errors", *_ONLY_THE_COUNTS]
    return subprocess.run([*command, *for_pytest], cwd=prefix / _TESTS, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
