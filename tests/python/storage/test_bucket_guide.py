import shardkeep
from support.docs import follow_guide


def test_the_guide_resumes_from_a_bucket(url, tmp_path):
    follow_guide("save-to-a-bucket.md", tmp_path, RUN=url)
    assert shardkeep.load(tmp_path / "local-copy")["weight"].tolist() == [40] * 1000
