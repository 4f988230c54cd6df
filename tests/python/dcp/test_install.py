"""install() routes stock DCP's own entry points to shardkeep, and uninstall() routes them back."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import format_utils, load, save, state_dict_loader
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict as private_load

import shardkeep
from shardkeep import DamagedError, MismatchError, UnsupportedError
from support.tools import assert_same, flip_a_bit, installed, python, ramp

pytestmark = pytest.mark.every_torch


@pytest.fixture(autouse=True)
def _uninstall():
    yield
    shardkeep.uninstall()


def is_ours(path):
    return any(path.glob("manifest.*"))


def test_it_is_idempotent_and_undone(tmp_path):
    before = (
        dcp.save,
        dcp.async_save,
        state_dict_loader._load_state_dict,
        format_utils._save_state_dict,
    )
    held = [dcp.save]
    shardkeep.install()
    shardkeep.install()
    held.append(dcp.save)
    for number, call in enumerate([*held, save]):
        call({"step": 1}, checkpoint_id=tmp_path / f"on{number}")
        assert is_ours(tmp_path / f"on{number}")

    shardkeep.uninstall()
    assert before == (
        dcp.save,
        dcp.async_save,
        state_dict_loader._load_state_dict,
        format_utils._save_state_dict,
    )
    for number, call in enumerate([*held, save]):
        call({"step": 1}, checkpoint_id=tmp_path / f"off{number}")
        assert not is_ours(tmp_path / f"off{number}")
    load(state := {"step": 0}, checkpoint_id=tmp_path / "on0")
    assert state == {"step": 1}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "loader",
    [
        lambda state, path: load(state, checkpoint_id=path),
        lambda state, path: dcp.load_state_dict(state, dcp.FileSystemReader(path), no_dist=True),
        lambda state, path: private_load(state, dcp.FileSystemReader(path), no_dist=True),
        lambda _, path: format_utils.dcp_to_torch_save(path, path / "merged.pt"),
    ],
    ids=["imported earlier", "older form", "private", "format_utils"],
)
def test_every_way_to_load_is_verified(path, loader):
    shardkeep.save(path, {"w": ramp(10_000)})
    flip_a_bit(next(path.glob("data.*/*")))
    loader({"w": torch.zeros(10_000)}, path)
    shardkeep.install()
    with pytest.raises(dcp.CheckpointException) as caught:
        loader({"w": torch.zeros(10_000)}, path)
    assert isinstance(caught.value, DamagedError)
    assert caught.value.key == "w"


def test_the_converters_work_both_ways(path, tmp_path):
    state = {"model": {"layers": [ramp(2), ramp(0)]}, "step": 3}
    torch.save(state, tmp_path / "in.pt")
    shardkeep.install()
    format_utils.torch_save_to_dcp(tmp_path / "in.pt", path)
    format_utils.dcp_to_torch_save(path, tmp_path / "out.pt")
    assert is_ours(path)
    assert_same(torch.load(tmp_path / "out.pt"), state)


def test_a_background_save_runs_beside_a_foreground_one(ranks, tmp_path):
    def work(rank):
        with installed():
            group = dist.new_group()
            future = dcp.async_save(
                {"w": ramp(9)}, checkpoint_id=tmp_path / "a", process_group=group
            )
            dcp.save({"w": ramp(3)}, checkpoint_id=tmp_path / "b")
            return list(future.result().state_dict_metadata)

    assert ranks.run(2, work) == [["w"]] * 2
    assert is_ours(tmp_path / "a")
    assert_same(shardkeep.load(tmp_path / "a"), {"w": ramp(9)})


@pytest.mark.parametrize(
    ("wanted", "complaint"),
    [
        ({"m": {"w": torch.zeros(2).half(), "b": torch.zeros(1)}}, "casting 'm.w'"),
        ({"m": {"w": torch.zeros(2)}}, "no rank asks for: 'm.b'"),
    ],
)
def test_strict_turns_doubts_into_errors(path, wanted, complaint):
    shardkeep.install(strict=True)
    dcp.save({"m": {"w": ramp(2), "b": ramp(1)}}, checkpoint_id=path)
    with pytest.raises(MismatchError, match=f"(?s){complaint}.*strict=True"):
        dcp.load(wanted, checkpoint_id=path)
    assert not wanted["m"]["w"].any()
    shardkeep.install()
    with pytest.warns(UserWarning, match=complaint) as caught:
        dcp.load(wanted, checkpoint_id=path)
    assert [w.filename for w in caught if "shardkeep" in str(w.message)] == [__file__]
    assert wanted["m"]["w"].tolist() == [0, 1]


def test_strict_leaves_nothing_to_stock(path):
    class Writer(dcp.FileSystemWriter):
        pass

    shardkeep.install(strict=True)
    with pytest.raises(UnsupportedError, match=r"its Writer.*strict=True"):
        dcp.save({"step": 1}, storage_writer=Writer(path))
    assert not path.exists()


def test_without_torch_it_says_what_is_missing():
    code = """
        import shardkeep
        shardkeep.uninstall()
        try:
            shardkeep.install()
        except shardkeep.UnsupportedError as error:
            print(error)
    """
    assert "install torch" in python(code, without=["torch"])
