"""Writes the files in samples/, which the fuzzers start from. It needs torch and safetensors."""

import collections
import datetime
import io
import pickle
from pathlib import Path

import safetensors.torch
import torch

SAMPLES = Path(__file__).parent / "samples"
STOCK = Path(__file__).parents[1] / "python/stock_checkpoints/torch-2.13.0"


def state():
    grid = torch.arange(12.0).reshape(3, 4)
    loop = [1]
    loop.append(loop)
    return {
        "model": collections.OrderedDict(w=torch.nn.Parameter(grid), t=grid.t(), row=grid[1]),
        "views": (torch.tensor([1j]).conj(), torch.ones(2, dtype=torch.float8_e5m2)),
        "groups": [{"lr": 0.1, "params": [0, 2**70]}],
        (1, None): collections.defaultdict(list, a=[b"x", {True}, frozenset([2])]),
        "sparse": torch.eye(2).to_sparse(),
        "when": datetime.date(2020, 1, 2),
        "loop": loop,
    }


def save(name, value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    (SAMPLES / name).write_bytes(file.getvalue())


def short_index(*keys):
    """Most changes to the whole index would fall on parts that repeat."""
    index = pickle.loads((STOCK / ".metadata").read_bytes())
    index.state_dict_metadata = {key: index.state_dict_metadata[key] for key in keys}
    index.planner_data = {key: index.planner_data[key] for key in keys}
    index.storage_data = {at: place for at, place in index.storage_data.items() if at.fqn in keys}
    index.storage_meta = None
    return pickle.dumps(index)


(SAMPLES / "short.metadata").write_bytes(short_index("model.rows", "step"))
save("protocol2.pt", state())
save("protocol5.pt", state(), pickle_protocol=5)
save("legacy.pt", state(), _use_new_zipfile_serialization=False)
(SAMPLES / "marker.pickle").write_bytes(
    pickle.dumps({"step": 3, "ts": datetime.datetime.fromisoformat("2020-01-02")})
)
safetensors.torch.save_file(
    {"w": torch.ones(2, 3), "b": torch.ones(3, dtype=torch.bfloat16), "none": torch.ones(0)},
    SAMPLES / "model.safetensors",
    {"tied": "w"},
)
