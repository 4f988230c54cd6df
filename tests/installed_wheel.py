"""Run by `scripts/test wheel`, in an environment that holds only the wheel and what it requires."""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import shardkeep

package = Path(shardkeep.__file__).parent
assert package.is_relative_to(sys.prefix)
assert importlib.util.find_spec("torch") is None
assert (package / "py.typed").exists()
assert (package / "_core.pyi").exists()
assert shardkeep.__version__ == importlib.metadata.version("shardkeep")

shardkeep.save("ckpt", {"w": np.arange(6).astype(ml_dtypes.bfloat16), "step": 3})
state = shardkeep.load("ckpt")
assert (state["w"].dtype, state["w"].tolist(), state["step"]) == ("bfloat16", [0, 1, 2, 3, 4, 5], 3)

command = Path(sys.executable).with_name("shardkeep")
for line in ("--version", "convert ckpt ckpt.pt --to torch", "verify ckpt.pt", "diff ckpt ckpt.pt"):
    subprocess.run([command, *line.split()], check=True)
print("It saves and loads, and its command runs.")
