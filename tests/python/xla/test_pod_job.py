"""A job whose weight stock DCP loses works with shardkeep. Its two programs meet through xla://."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.checkpoint import FileSystemReader

from support.command import report
from support.ranks import free_port


def run_on_two_hosts(arguments, directories, import_path):
    here = Path(__file__).parent
    environment = import_path | {"MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port())}
    jobs = [
        subprocess.Popen(
            [sys.executable, here / "pod_job.py", str(host), *arguments.split()],
            cwd=directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for host, directory in enumerate(directories)
    ]
    try:
        return [(job.communicate(timeout=200)[0], job.returncode) for job in jobs]
    finally:
        for job in jobs:
            job.kill()


@pytest.mark.parametrize(
    ("second_host", "arguments"),
    [(0, "shardkeep.dcp"), (1, "torch.distributed.checkpoint install")],
    ids=["shared, by import", "private, by install"],
)
def test_the_job_loads_exactly_what_it_saved(hosts, second_host, arguments, import_path):
    for output, status in run_on_two_hosts(arguments, [hosts[0], hosts[second_host]], import_path):
        assert status == 0, output
        assert "exact: True True" in output
    sizes = [file.stat().st_size for host in hosts for file in host.glob("ckpt/data.*/*")]
    assert len(sizes) == 2
    assert min(sizes) > 0
    assert (hosts[second_host] / "ckpt/.metadata").exists()


@pytest.mark.parametrize("second_host", [0, 1], ids=["shared", "private"])
def test_stock_fails_the_same_job(hosts, second_host, import_path):
    results = run_on_two_hosts(
        "torch.distributed.checkpoint", [hosts[0], hosts[second_host]], import_path
    )
    for output, status in results:
        assert status != 0
        assert "KeyError: 'layer.weight'" in output
    assert list(FileSystemReader(hosts[0] / "ckpt").read_metadata().state_dict_metadata) == [
        "layer.bias"
    ]
    assert (hosts[second_host] / "ckpt/__1_0.distcp").stat().st_size == 0
    assert not (hosts[1] / "ckpt/.metadata").exists()

    found = report("verify", *(hosts[host] / "ckpt" for host in (0, second_host)), status=1)
    assert [(one["kind"], one["key"]) for one in found["problems"]] == [("missing", "layer.weight")]
    assert all(word in " ".join(found["advice"]) for word in ("SPMDSavePlanner", "__1_0.distcp"))
    if second_host:
        assert "rank 0" in report("verify", hosts[1] / "ckpt", status=1)["advice"][0]
