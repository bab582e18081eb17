"""The passes between tile IR and emission. `nvptx/compiler.py` lists them in order."""
