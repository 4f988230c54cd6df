"""With a URL, the path is all that changes."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as stock
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import shardkeep
import shardkeep.dcp
from shardkeep import ConflictError, NotFoundError, StorageError, UsageError
from support.servers import BUCKET, KEY, SECRET, gcsfs_options
from support.tools import SENTINEL, assert_same, installed, python, ramp
from support.versions import LARGE, load_version, overwrite_and_load, save_version

STATE = {"w": ramp(30, 7), "step": 3}


def blank():
    return {"w": torch.full((30, 7), SENTINEL), "step": 0}


def options_for(url):
    return gcsfs_options() if url.startswith("gs") else {}


def files_of(url):
    return fsspec.url_to_fs(url, **options_for(url), skip_instance_cache=True)[0]


def test_replicas_take_each_byte_from_a_bucket_once_without_being_asked_to(ranks, s3_url):
    size = shardkeep.save(s3_url, {"w": ramp(3 << 20)}).bytes

    def work(_):
        report = shardkeep.LoadReport()
        assert_same(shardkeep.load(s3_url, report=report), {"w": ramp(3 << 20)})
        return report.bytes, report.shared_bytes

    read, shared = ranks.run(3, work)[0]
    assert (read <= 1.01 * size, shared) == (True, 2 * (12 << 20))


def test_overwrites_load_on_other_layouts_and_with_stock(ranks, url):
    assert ranks.run(2, lambda _: overwrite_and_load(url, [1, 2], LARGE)) == [[1, 2]] * 2
    assert ranks.run(3, lambda _: load_version(url, LARGE)) == [2] * 3
    kinds = sorted(name.rpartition(".")[2] for name in files_of(url).find(url))
    assert kinds == ["distcp", "distcp", "json", "metadata"]
    state = {"w": torch.zeros(LARGE, 1000)}
    stock.load(state, storage_reader=FsspecReader(url, **options_for(url)))
    assert torch.equal(state["w"], ramp(LARGE, 1000, start=2))
    assert shardkeep.open(url)["w"][5, :2].tolist() == [5002, 5003]


@pytest.mark.parametrize("name", ["my run/step 1 #2?x=%20&y+*[0]", "実験/точка", "a//b/./c/"])
def test_names_as_people_type_them(url, name):
    shardkeep.save(f"{url}/{name}", STATE)
    assert_same(shardkeep.load(Path(f"{url}/{name}")), STATE)
    (index,) = [key for key in files_of(url).find(url) if key.endswith(".metadata")]
    assert index == str(Path(url.partition("://")[2], name, ".metadata"))


def test_other_spellings_of_a_scheme(gs_url):
    shardkeep.save(gs_url.replace("gs:", "gcs:"), STATE)
    assert_same(shardkeep.load(gs_url.replace("gs:", "GS:").encode()), STATE)


def test_a_neighbour_with_the_same_beginning_is_left_alone(url):
    for version in (1, 2):
        save_version(url + "-2", version)
        save_version(url, version + 2)
    assert (load_version(url + "-2"), load_version(url)) == (2, 4)


def test_what_is_no_checkpoint_says_so(url):
    with pytest.raises(NotFoundError):
        shardkeep.load(url)
    shardkeep.save(f"{url}/final", STATE)
    with pytest.raises(NotFoundError, match="did you mean final/"):
        shardkeep.load(url)
    files_of(url).pipe_file(f"{url}/notes", b"precious")
    with pytest.raises(StorageError, match="runs through a file"):
        shardkeep.save(f"{url}/notes", STATE)


def test_foreign_checkpoints(url, tmp_path):
    tensors = {f"t{n}": ramp(70_000, start=n) for n in range(5)}
    torch.save(tensors, tmp_path / "model.pt")
    files = files_of(url)
    files.put_file(tmp_path / "model.pt", f"{url}/model.pt")
    index = ", ".join(f'"{name}": "{name}.safetensors"' for name in tensors)
    files.pipe_file(
        f"{url}/hf/model.safetensors.index.json", b'{"weight_map": {%s}}' % index.encode()
    )
    for name, tensor in tensors.items():
        files.pipe_file(f"{url}/hf/{name}.safetensors", safetensors.torch.save({name: tensor}))
    stock.save(tensors, storage_writer=FsspecWriter(f"{url}/dcp", **options_for(url)))
    for name in ("model.pt", "hf", "hf/model.safetensors.index.json", "dcp"):
        assert_same(shardkeep.load(f"{url}/{name}"), tensors)
    shardkeep.save(f"{url}/dcp", STATE)
    assert not [name for name in files.find(f"{url}/dcp") if "__0_0" in name]


def test_many_small_foreign_tensors_take_few_requests(gcs, gs_url, tmp_path):
    tensors = {f"t{n}": ramp(100, start=n) for n in range(500)}
    torch.save(tensors, tmp_path / "model.pt")
    files_of(gs_url).put_file(tmp_path / "model.pt", f"{gs_url}/model.pt")
    stock.save(tensors, storage_writer=FsspecWriter(f"{gs_url}/dcp", **gcsfs_options()))
    for name in ("model.pt", "dcp"):
        gcs.calm()
        assert_same(shardkeep.load(f"{gs_url}/{name}"), tensors)
        assert len(gcs.seen) < 20


def test_the_stand_in_takes_a_url_in_every_way(url):
    options = options_for(url)
    ways = [
        ({"checkpoint_id": url}, {"checkpoint_id": Path(url)}),
        ({"storage_writer": FsspecWriter(Path(url))}, {"checkpoint_id": url}),
        (
            {"storage_writer": stock.FileSystemWriter(url)},
            {"storage_reader": stock.FileSystemReader(url)},
        ),
        (
            {"storage_writer": FsspecWriter(f"{url}-other", **options), "checkpoint_id": url},
            {"storage_reader": FsspecReader(url, **options)},
        ),
    ]
    with installed():
        for step, (saving, loading) in enumerate(ways):
            metadata = stock.save(STATE | {"step": step}, **saving)
            stock.load(state := blank(), **loading)
            assert_same(state, STATE | {"step": step})
            assert metadata.storage_meta.checkpoint_id == url
            assert sum("manifest" in name for name in files_of(url).ls(url)) == 1
        with pytest.raises(ConflictError, match="overwrite=False"):
            stock.save(STATE, storage_writer=stock.FileSystemWriter(url, overwrite=False))


def test_the_stand_in_keeps_the_identity_that_fsspec_was_given(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    given = {"key": KEY, "secret": SECRET}
    shardkeep.dcp.save(STATE, storage_writer=FsspecWriter(s3_url, **given), checkpoint_id=s3_url)
    monkeypatch.setitem(fsspec.config.conf, "s3", given)
    shardkeep.dcp.load(state := blank(), checkpoint_id=s3_url)
    assert_same(state, STATE)


def test_stock_is_never_handed_a_url_that_it_takes_for_a_folder(gs_url):
    writer = type("Own", (stock.FileSystemWriter,), {})(gs_url)
    with (
        pytest.warns(UserWarning, match="stock DCP does"),
        pytest.raises(UsageError, match="local folder"),
    ):
        shardkeep.dcp.save(STATE, storage_writer=writer)
    with (
        pytest.warns(UserWarning, match="stock DCP does"),
        pytest.raises(UsageError, match="local folder"),
    ):
        shardkeep.dcp.async_save(STATE, storage_writer=writer)


def test_a_writer_follows_a_checkpoint_id_to_another_server(tmp_path):
    class ByHost(LocalFileSystem):
        protocol = "byhost"

        def __init__(self, host):
            super().__init__()
            self.host = host

        @staticmethod
        def _get_kwargs_from_urls(url):
            return {"host": url.split("/")[2]}

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.split("/", 3)[3] if "://" in path else path

        def pipe_file(self, path, value):
            hosts.add(self.host)
            super().pipe_file(path, value)

    hosts = set()
    fsspec.register_implementation("byhost", ByHost, clobber=True)
    writer = FsspecWriter(f"byhost://one{tmp_path}/a")
    shardkeep.dcp.save(STATE, storage_writer=writer, checkpoint_id=f"byhost://two{tmp_path}/b")
    assert hosts == {"two"}


def test_a_manager_on_a_url(ranks, url):
    def work(rank):
        with shardkeep.Manager(url, keep=2) as manager:
            for step in range(4):
                manager.save(step, {"w": ramp(9, start=step)})
        step, state = (manager := shardkeep.Manager(url)).restore()
        return manager.steps(), step, state["w"][0].item()

    assert ranks.run(2, work) == [([2, 3], 3, 3)] * 2
    assert {name.split("/")[3] for name in files_of(url).find(url)} == {"step-2", "step-3"}


def test_a_program_ends_cleanly_straight_after_its_last_request(gs_url):
    code = "import sys, shardkeep; shardkeep.async_save(sys.argv[1], 7)"
    with ThreadPoolExecutor(4) as pool:  # it takes busy cores to make obstore's threads late
        list(pool.map(lambda n: python(code, f"{gs_url}/{n}"), range(12)))
    assert [shardkeep.load(f"{gs_url}/{n}") for n in range(12)] == [7] * 12


def test_a_missing_extra_gives_the_command_and_the_stand_in_goes_on_with_fsspec(s3_url):
    code = """
        import sys, shardkeep, shardkeep.dcp
        for url in ("gs://b/c", "s3://b/c", "az://b/c"):
            try:
                shardkeep.save(url, {})
            except shardkeep.UnsupportedError as error:
                print(str(error).partition("run: ")[2])
        shardkeep.dcp.save({"step": 3}, checkpoint_id=sys.argv[1])
        sys.modules["fsspec"] = None
        try:
            shardkeep.load("sftp://host/c")
        except shardkeep.UnsupportedError as error:
            print(str(error).partition("run: ")[2])
    """
    assert python(code, s3_url, without=["obstore"]).splitlines() == [
        "pip install obstore google-auth requests",
        "pip install obstore botocore",
        "pip install obstore azure-identity",
        "pip install fsspec",
    ]
    assert shardkeep.load(s3_url) == {"step": 3}


def test_stores_that_are_private_to_each_process_work_like_private_directories(ranks, tmp_path):
    url = f"memory://{tmp_path.name}"
    assert ranks.run(2, lambda _: overwrite_and_load(url, [1, 2], LARGE)) == [[1, 2]] * 2


def test_a_store_with_no_rename_append_seek_truncate_or_link():
    class Bare(MemoryFileSystem):
        protocol = "bare"
        mv = copy = cp_file = touch = None

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("bare://"))

        def open(self, path, mode="rb", **options):
            file = super().open(path, mode, **options)
            assert mode in ("rb", "wb")
            if mode == "rb":
                return file
            return type("Stream", (), {"write": file.write, "close": file.close})

        def pipe_file(self, path, value):
            self.open(path, "wb").write(value)

    fsspec.register_implementation("bare", Bare, clobber=True)
    assert overwrite_and_load("bare://run", [1, 2], LARGE) == [1, 2]
    assert len(Bare().find("run")) == 3
    Bare().rm("run", recursive=True)


def test_the_weights_alone_take_few_parallel_reads_and_hardly_any_optimizer_bytes(
    ranks, gcs, gs_url
):
    def save(rank):
        def tensors():
            rows = [ramp(64, 64, start=n)[16 * rank : 16 * rank + 16].clone() for n in range(400)]
            return [shardkeep.Sharded((64, 64), [((16 * rank, 0), part)]) for part in rows]

        shardkeep.save(gs_url, {"model": tensors(), "optim": {"m": tensors(), "v": tensors()}})

    ranks.run(4, save)
    gcs.calm()
    all_files = threading.Barrier(4, timeout=20)

    def before(request):
        time.sleep(0.02)
        if request.method == "GET" and request.path[-1].endswith(".distcp"):
            all_files.wait()  # only requests that are open together get through

    gcs.before = before
    model = shardkeep.load(gs_url, {"model": [torch.zeros(64, 64) for _ in range(400)]})["model"]
    assert_same(model, [ramp(64, 64, start=n) for n in range(400)])
    reads = [seen.received for seen in gcs.seen if seen.name.endswith(".distcp")]
    assert len(reads) == 8  # each file's index, and its weights
    assert sum(reads) < 1.35 * 400 * 64 * 64 * 4  # the rest is the framing for stock readers


@pytest.mark.parametrize(("memory", "least"), [(1 << 20, 5 << 20), (1 << 30, 6 << 20)])
def test_parts_are_equal_and_follow_the_budget(gcs, gs_url, memory, least):
    assert overwrite_and_load(gs_url, [1], 14_000, memory=memory) == [1]
    (size,) = {seen.sent for seen in gcs.seen if "partNumber" in seen.query}
    assert least <= size < least + (1 << 20)
    assert max(seen.received for seen in gcs.seen) == min(memory, 8 << 20)


def test_parts_go_up_side_by_side(gcs, gs_url):
    pair = threading.Barrier(2, timeout=20)
    gcs.before = lambda request: request.query.get("partNumber") in ("1", "2") and pair.wait()
    assert overwrite_and_load(gs_url, [1], LARGE * 2) == [1]
    assert not pair.broken


def _try_in_child(opened, url, results):
    for work in (lambda: shardkeep.load(url), lambda: opened["w"][0]):
        try:
            work()
        except UsageError as error:
            results.put(str(error))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_the_parent_goes_on(gs_url):
    save_version(gs_url, 1)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=_try_in_child, args=(shardkeep.open(gs_url), gs_url, results))
    child.start()
    for _ in range(2):
        assert '"spawn"' in results.get(timeout=60)
    child.join()
    assert load_version(gs_url) == 1


def test_a_fork_counts_only_after_a_request_be_it_the_programs_own(gcs):
    code = f"""
        import os, obstore, shardkeep

        def save_in_child():
            if os.fork() == 0:
                try:
                    print(shardkeep.save("gs://{BUCKET}/ckpt", 1, timeout=20).path, flush=True)
                except shardkeep.UsageError as error:
                    print("forked" in str(error), flush=True)
                os._exit(0)
            os.wait()

        save_in_child()
        obstore.store.GCSStore("{BUCKET}").list_with_delimiter()
        save_in_child()
    """
    assert python(code).split() == [f"gs://{BUCKET}/ckpt", "True"]
