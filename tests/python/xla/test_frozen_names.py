"""The public names of shardkeep.xla are those that are pinned."""

from frozen.surface import names_in, pinned


def test_the_public_names_stay():
    import shardkeep.xla

    assert list(names_in(shardkeep.xla, shardkeep.xla.__all__)) == pinned("xla_names.txt")
