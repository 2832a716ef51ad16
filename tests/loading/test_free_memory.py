import pytest

from pytest_circuitlens import _machine as free_memory


@pytest.mark.parametrize(("limit", "any_left"), [("1000\n", False), ("max\n", True)])
def test_a_containers_limit_counts(tmp_path, monkeypatch, limit, any_left):
    (tmp_path / "limit").write_text(limit)
    monkeypatch.setattr(free_memory, "CONTAINER_LIMITS", [tmp_path / "missing", tmp_path / "limit"])
    assert (free_memory.free_memory("cpu") > 0) == any_left
