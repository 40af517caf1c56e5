import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import actors
from runtime.model._bundle import Bundle, digest_of, unpack


def bundle_of(files):
    return Bundle(digest_of(files), files)


def test_the_digest_depends_on_names_and_content_but_not_order():
    assert digest_of({"a": b"1", "b": b"2"}) == digest_of({"b": b"2", "a": b"1"})
    assert len({digest_of(files) for files in [{"a": b"b"}, {"ab": b""}, {"a": b"c"}, {"c": b"b"}]}) == 4


def test_racing_callers_all_see_one_complete_folder(tmp_path):
    bundle = bundle_of({f"package/{n}.py": b"%d" % n for n in range(50)})
    start = threading.Barrier(6)

    def race(_):
        start.wait()
        return len(list(unpack(bundle, tmp_path / "cache").glob("package/*")))

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(race, range(6))) == {50}
    folder = unpack(bundle, tmp_path / "cache")
    assert list((tmp_path / "cache").iterdir()) == [folder] == [tmp_path / "cache" / bundle.digest]
    assert (folder / "package/7.py").read_bytes() == b"7"


@pytest.mark.parametrize("name", ["../out.py", "a/../../../out.py", "{tmp}/out.py", "", "a//b", "a\0"])
def test_a_path_outside_the_folder_is_refused(tmp_path, name):
    with pytest.raises(actors.SpawnFailed, match="not inside"):
        unpack(bundle_of({name.format(tmp=tmp_path): b""}), tmp_path / "cache")
    assert not any(tmp_path.iterdir())


def test_a_wrong_digest_or_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(actors.SpawnFailed, match="do not match"):
        unpack(Bundle("..", {"a.py": b""}), tmp_path)
    with pytest.raises(IsADirectoryError):
        unpack(bundle_of({"a": b"", "a/b": b""}), tmp_path)
    assert not any(tmp_path.iterdir())
