"""The code in the README and the reference runs, and the manual's links lead somewhere."""

import re

import numpy as np
import pytest
import torch

import shardkeep
from shardkeep import Sharded
from support.docs import PAGES, ROOT, read_page, run_examples, snippets
from support.tools import flip_a_bit, ramp


def test_a_whole_load_and_a_partial_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("save-and-load.md")
    assert names["state"]["model"]["weight"].trace() == 3
    assert names["encoder"].weight.tolist() == names["model"]["body"].weight.tolist()
    assert names["encoder"].bias.tolist() != names["model"]["body"].bias.tolist()


def test_the_example_of_a_reordered_optimizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_examples("optimizers.md")["reordered"].state) == 4


def test_the_example_of_a_layout_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("layout-maps.md")
    grown = names["new"]["embedding"].weight
    assert grown[:10].tolist() == names["old"]["embedding"].weight.tolist()
    assert grown[10:].all()


def test_the_loop_for_a_long_run_and_its_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (run_examples("manager.md") for _ in range(2))
    assert (first["manager"].steps(), second["restored"].step) == ([30, 40, 50], 50)
    assert first["model"].weight.tolist() == second["model"].weight.tolist()


def test_the_examples_of_a_local_tier_and_of_unchanged_tensors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("local-tier.md")["manager"].drained_step() == 6
    (tmp_path / "run").rename("drained")
    names = run_examples("unchanged-tensors.md")
    assert names["report"].reused_bytes >= names["base"].nbytes > 100 * names["report"].bytes


def test_the_rollback_and_the_evaluator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = run_examples("history.md")["evaluator"].history()
    assert [one.metric for one in history] == [4, 10, None, None]


def test_errors_are_caught_by_their_kind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("errors.md")["key_at_fault"] == "model.weight"


def test_the_readmes_fragments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(2, 2)
    names = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 500}
    try:
        exec("".join(snippets("README.md")).replace("gs://bucket/", ""), names)
    finally:
        shardkeep.uninstall()
    assert (names["state"]["step"], names["manager"].steps()) == (500, [500])


def test_every_link_leads_somewhere():
    for page in PAGES:
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, file, anchor)


def test_the_readme_lists_every_page():
    readme = read_page("README.md")
    others = [page.relative_to(ROOT) for page in PAGES if page != ROOT / "README.md"]
    assert [page for page in others if f"]({page})" not in readme] == []


def test_the_reference_has_every_public_name():
    reference = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    assert [name for name in shardkeep.__all__ if not re.search(rf"[`.]{name}\b", reference)] == []


def test_the_line_that_moves_a_job(path):
    import torch.distributed.checkpoint as dcp

    try:
        run_examples("dcp.md")
        dcp.save({"step": 1}, checkpoint_id=path)
    finally:
        shardkeep.uninstall()
    assert any(path.glob("manifest.*"))


def test_the_format_page_is_enough_for_a_reader(ranks, path):
    def wholes():
        return {
            "scalar": ramp(start=3).numpy(),
            "empty": ramp(4, 0).numpy(),
            "pieces": np.arange(40_000_000, dtype=np.int32),
            "grid": ramp(400, 300).numpy(),
            "irregular": ramp(4, 4).numpy(),
        }

    def save(rank):
        state = wholes()
        grid, irregular = state["grid"], state["irregular"]
        rows = [((at, 0), grid[at : at + 50]) for at in range(50 * (rank % 2), 400, 100)]
        parts = [
            ((0, 0), irregular[:2]),
            ((2, 0), irregular[2:, :1]),
            ((2, 1), irregular[2:, 1:]),
        ]
        state["grid"] = Sharded(grid.shape, rows)
        state["irregular"] = Sharded(irregular.shape, [parts[rank]])
        shardkeep.save(path, state)

    ranks.run(3, save)
    read_tensor = run_examples("format.md")["read_tensor"]
    for name, whole in wholes().items():
        np.testing.assert_array_equal(read_tensor(path, name), whole, strict=True)

    for file in path.glob("data.*/*"):
        flip_a_bit(file)
    with pytest.raises(AssertionError):
        read_tensor(path, "pieces")
