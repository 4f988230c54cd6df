import shardkeep
from support.docs import follow_guide


def test_the_guide_resumes_on_fewer_devices(tmp_path):
    follow_guide("train-with-jax.md", tmp_path)
    assert shardkeep.Manager(tmp_path / "run").steps() == [30, 40]
