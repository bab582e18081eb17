"""PyTorch's private API is used only in torch_internals/."""

import ast
from pathlib import Path

import pytest
import torch

import torch_tiles

PACKAGE = Path(torch_tiles.__file__).parent
PRIVATE_MEMBERS = {
    name
    for owner in (torch.Tensor, torch.UntypedStorage, torch.ops.aten.add.Tensor, torch.nn.Module())
    for name in dir(owner)
    if name.startswith("_") and not name.startswith("__")
}


def is_private(path):
    parts = path.split(".")
    if parts[0] != "torch" or parts[1:2] == ["ops"]:  # an op's name is in graphs, and so public
        return False
    return any(part == "experimental" or (part.startswith("_") and not part.startswith("__")) for part in parts)


def private_uses(source):
    tree, imported, found = ast.parse(source), {}, []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                imported[alias.asname or alias.name] = path
                found += [path] if is_private(path) else []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            is_member = node.attr in PRIVATE_MEMBERS and root not in ("self", "aten")
            found += [ast.unparse(node)] if is_member or is_private(f"{imported.get(root)}.{rest}") else []
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch.fx.experimental import symbolic_shapes",
        "import torch\ntorch._C.anything",
        "from torch import fx\nfx.node._side_effectful_functions",
        "op._schema",
        "x._version",
    ],
)
def test_each_spelling_is_found(source):
    assert private_uses(source)


def test_the_other_folders_keep_to_public_api():
    files = (path for path in PACKAGE.rglob("*.py") if "torch_internals" not in path.parts)
    assert {str(path): uses for path in files if (uses := private_uses(path.read_text(encoding="utf-8")))} == {}
