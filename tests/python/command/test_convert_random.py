"""A property of convert: whatever a folder holds, no byte that convert did not write is ever lost.

A seed picks a series of steps in one directory. Some are conversions, of any format and between any
two places. The others are what people do in between: they add files, edit outputs and make links.
A model of who wrote each file says which ones must come through every conversion untouched.

SHARDKEEP_SEEDS=1000 runs a longer sweep.
"""

import contextlib
import json
import os
import random
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import shardkeep
from shardkeep import CheckpointError

SEEDS = int(os.environ.get("SHARDKEEP_SEEDS", "40"))
STEPS = 25

FOLDERS = ("out", "out", "out", "other", "alias", "out/2_Dense")
NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-00001-of-00002.safetensors",
    "pytorch_model.bin",
    "model.pt",
    "adapter_model.safetensors",
    "config.json",
    "tokenizer.json",
    "notes.txt",
    ".metadata",
    "2_Dense/model.safetensors",
    "qformer_tokenizer/vocab.txt",
)

pytestmark = pytest.mark.filterwarnings("ignore:shardkeep")


def tensors(dice):
    return {name: np.full(8, dice.random(), np.float32) for name in ("a.weight", "b.weight")}


class Workplace:
    def __init__(self, root, seed):
        self.root, self.dice = root, random.Random(seed)
        # What convert wrote: each file's contents, and the kind of output that it is part of.
        self.written = {}
        self.last = None
        for number in range(2):
            shardkeep.save(root / f"ckpt{number}", tensors(self.dice))
            base = root / f"base{number}"
            self.put(base / "config.json", json.dumps({"number": number}).encode())
            self.put(base / "qformer_tokenizer/vocab.txt", b"words")
        self.put(root / "base0/2_Dense/config.json", b"{}")
        self.put(root / "base0/tokenizer.json", b"{}")
        self.put(root / "base0/modules.json", b'[{"path": "2_Dense"}]')
        self.put(root / "base0/2_Dense/model.safetensors", self.weights())
        (root / "out").mkdir()
        (root / "alias").symlink_to("out")

    def weights(self):
        return safetensors.numpy.save(tensors(self.dice))

    def put(self, file, contents):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(contents)

    def snapshot(self):
        """Each file's contents and each link's target, by its real path."""
        found = {}
        for directory, folders, files in os.walk(self.root):
            for path in (self.root / directory / name for name in folders + files):
                if path.is_symlink():
                    found[path] = os.readlink(path)
                elif path.is_file():
                    found[path] = path.read_bytes()
        return found

    def any_folder(self):
        return self.root / self.dice.choice(FOLDERS)

    def any_file(self):
        return self.any_folder() / self.dice.choice(NAMES)

    def any_output(self):
        return self.dice.choice([path for path in self.written if path.is_file()] or [None])

    def add_file(self):
        self.put(self.any_file(), self.dice.choice([self.weights(), self.dice.randbytes(40)]))

    def edit_output(self):
        if not (file := self.any_output()):
            return
        contents = bytearray(file.read_bytes())
        how = self.dice.choice(["flip", "flip", "append", "zip"])
        if how == "zip" and zipfile.is_zipfile(file):
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr(f"archive/{self.dice.random()}", "mine")
            return
        if how == "append":
            contents += b" "
        else:
            contents[self.dice.randrange(len(contents))] ^= 1 << self.dice.randrange(7)
        file.write_bytes(contents)

    def move_and_link(self):
        """An output or its folder goes elsewhere, and a link takes its place."""
        if not (file := self.any_output()):
            return
        moved = self.dice.choice([file, file.parent])
        if moved != self.root and not moved.is_symlink():
            place = moved.rename(self.root / f"moved{self.dice.random()}")
            moved.symlink_to(place)
            self.written = {
                place / path.relative_to(moved) if path.is_relative_to(moved) else path: one
                for path, one in self.written.items()
            }

    def link(self):
        self.any_file().symlink_to(self.dice.choice([self.any_file(), self.root / "nowhere"]))

    def clear(self):
        shutil.rmtree(self.root / "out")
        (self.root / "out").mkdir()

    def convert(self):
        dice = self.dice
        if self.last is None or dice.random() < 0.4:  # otherwise it goes where the last one went
            to = dice.choice(["hf", "hf", "safetensors", "torch", "shardkeep"])
            is_file = to == "torch" or (to == "safetensors" and dice.random() < 0.5)
            self.last = to, is_file, self.any_file() if is_file else self.any_folder()
        to, is_file, destination = self.last
        source = self.root / f"ckpt{dice.randrange(2)}"
        if dice.random() < 0.25:
            source = dice.choice(
                [
                    self.any_folder(),
                    destination / "2_Dense",
                    self.any_output() or destination,
                    destination,
                ]
            )
        options = {"to": to, "force": dice.random() < 0.8, "dtype": dice.choice([None, "fp16"])}
        if to == "hf":
            bases = [None, self.root / "base0", self.root / "base1", destination]
            options["config_from"] = dice.choice(bases)
        if to in ("hf", "safetensors") and not is_file:
            options["max_shard_size"] = dice.choice([32, 1000])
        self.convert_and_check(source, destination, options, kind=(to, is_file))

    def convert_and_check(self, source, destination, options, kind):
        before = self.snapshot()
        self.written = {path: one for path, one in self.written.items() if path in before}
        try:
            shardkeep.convert(source, destination, **options)
        except CheckpointError:
            assert self.snapshot() == before
            return
        after = self.snapshot()
        for path, contents in before.items():
            if after.get(path) != contents:
                assert options["force"], path
                assert self.written.get(path) == (contents, kind), path
        self.written |= {
            path: (contents, kind)
            for path, contents in after.items()
            if before.get(path) != contents
        }
        for read in (source, source / "model.safetensors"):
            if read.resolve() in before:
                assert after.get(read.resolve()) == before[read.resolve()], read


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_byte_that_convert_did_not_write_is_lost(tmp_path, seed):
    place = Workplace(tmp_path.resolve(), seed)
    meddling = (place.add_file, place.edit_output, place.move_and_link, place.link, place.clear)
    for _ in range(STEPS):
        if place.dice.random() < 0.65:
            place.convert()  # which makes the checks
            continue
        with contextlib.suppress(OSError):  # such as a file where a folder should be
            place.dice.choices(meddling, weights=(2, 4, 1, 1, 1))[0]()
