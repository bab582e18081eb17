import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]

PROGRAM = """
import sys
import torch

x = torch.randn(8, 100)
assert "torch_tiles" not in sys.modules
torch.testing.assert_close(torch.compile(lambda x: (x + 1).softmax(-1), backend="tiles")(x), x.softmax(-1))

import torch_tiles as tt
from torch_tiles import kernels

with tt.emulate():
    torch.testing.assert_close(kernels.softmax(x), x.softmax(-1))
print(tt.__file__)
"""


def package_files(folder):
    files = (path for path in (folder / "torch_tiles").rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if "__pycache__" not in path.parts}


def test_a_built_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "torch_tiles", source / "torch_tiles", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert package_files(site) == package_files(source)
    assert "tiles = torch_tiles." in next(site.glob("*.dist-info/entry_points.txt")).read_text()

    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
    )
    assert Path(output.decode().strip()).is_relative_to(site)
