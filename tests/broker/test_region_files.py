"""What a new broker does with files that it cannot trust; see docs/region-files.md."""

import ctypes
import os
import re
import shutil
import struct

import pytest
from support.pages import MIB
from support.shell import needs_root
from support.tables import filled, first

import tstage

from .support import assert_works, fingerprint, overwrite, region_files
from .wire import Ask, Status

PUNCH_HOLE = 3
FIRST_BLOCK = 1088  # in a region other than the root's
COMPATIBLE, INCOMPATIBLE, RING_LINE = 657600, 657608, 657616  # in the root


def punch(path):
    with path.open("r+b") as file:
        span = ctypes.c_int64(2 * MIB)
        assert ctypes.CDLL(None).fallocate(file.fileno(), PUNCH_HOLE, span, span) == 0


def wipe_object(root):
    overwrite(root, root.read_bytes().index(b"work\0"), b"\xff" * 300)


# What is done to the files of the root and of a second region, and the reason for the refusal.
DAMAGE = {
    "unknown version": (lambda root, _: overwrite(root, 8, b"\x63"), "format version"),
    "unknown version later": (lambda _, other: overwrite(other, 8, b"\x63"), "format version"),
    "older root": (lambda root, _: overwrite(root, 8, b"\1"), "disagree about their format"),
    "unknown feature": (lambda root, _: overwrite(root, INCOMPATIBLE + 7, b"\x80"), "a feature"),
    "other cache line": (lambda root, _: overwrite(root, RING_LINE, b"\x20"), "cache line"),
    "no magic": (lambda root, _: overwrite(root, 0, bytes(8)), "no header"),
    "emptied": (lambda root, _: os.truncate(root, 0), "no header"),
    "cut short": (lambda _, other: os.truncate(other, 2 * MIB), "cut short"),
    "extended": (lambda root, _: os.truncate(root, 4 * MIB), "extended"),
    "punched": (lambda _, other: punch(other), "lost some of its pages"),
    "renumbered": (lambda _, other: other.rename(other.with_suffix(".7")), "belongs elsewhere"),
    "root missing": (lambda root, _: root.unlink(), "first region is missing"),
    "region missing": (lambda _, other: other.unlink(), "region file is missing"),
    "unknown names": (lambda *files: [f.rename(f"{f}.v2") for f in files], "not of a kind"),
    "heap": (lambda _, other: overwrite(other, FIRST_BLOCK, b"\xff" * 64), "overwritten"),
    "object": (lambda root, _: wipe_object(root), "objects has been overwritten"),
}


def stage(daemon, container):
    with daemon.connect(container) as client:
        client.queue("work", ["int64"]).put([filled(client, 1, MIB // 2)])


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_refused_left_untouched_and_can_be_removed(durable, store, damage):
    stage(durable, "job")
    root, other = region_files(store)
    prefix = root.name.partition("region")[0]
    stage(durable, "neighbour")
    durable.kill()
    harm, reason = DAMAGE[damage]
    harm(root, other)
    (store / f"{prefix}region.3.new").touch()
    before = fingerprint(store.glob(prefix + "*"))

    durable.start()
    assert re.search(f"'job' was not adopted.*{reason}", durable.log)
    with pytest.raises(tstage.DataLoss, match=f"{reason}.*tstage rm"):
        durable.connect()
    assert durable.container()["damaged"]
    assert first(durable.connect("neighbour").queue("work").get()) == [1] * (MIB // 2)
    assert durable.end() == 0
    assert fingerprint(store.glob(prefix + "*")) == before

    durable.start().remove("job")
    assert not list(store.glob(prefix + "*"))
    assert_works(durable.connect())


@pytest.fixture
def left(daemons, tmpfs):
    """A dead broker that has left one container."""
    daemon = daemons("--hugetlbfs", tmpfs).start()
    stage(daemon, "job")
    daemon.kill()
    return daemon


def test_the_files_are_as_documented(left, tmpfs):
    (record,) = tmpfs.glob("*.container.*")
    terms = rf"{os.geteuid():x}\.ffffffff\.0\.0\.0\.{b'job'.hex()}"
    instance = re.fullmatch(rf"tstage\.([0-9a-f]{{16}})\.container\.{terms}", record.name)[1]
    assert record.stat().st_size == 0
    for number, path in enumerate(region_files(tmpfs), 1):
        assert path.name == f"tstage.{instance}.region.{number}"
        assert path.stat().st_mode & 0o777 == 0o600
        header = b"tstage\n\0", 2, number << 40 | 16, int(instance, 16), path.stat().st_size
        assert struct.unpack_from("=8s4Q", path.read_bytes()) == header


def test_an_unknown_compatible_feature_is_served_and_kept(left, tmpfs):
    root = region_files(tmpfs)[0]
    overwrite(root, COMPATIBLE + 7, b"\x80")
    assert left.start().connect().queue("work").size() == 1
    assert root.read_bytes()[COMPATIBLE + 7] == 0x80


def test_a_client_has_to_know_the_containers_features_and_cache_line(left, tmpfs):
    left.start()
    assert "another size of cache line" in left.ask(Ask.ATTACH, "job", line=32).error
    overwrite(region_files(tmpfs)[0], INCOMPATIBLE, b"\4")
    assert left.ask(Ask.ATTACH, "job", features=4).status == Status.OK
    with pytest.raises(tstage.FailedPrecondition, match="a feature that this client's library"):
        left.connect()


def test_a_region_on_a_node_that_cannot_exist_counts_as_unplaced(left, tmpfs):
    root = region_files(tmpfs)[0]
    entry = root.read_bytes().index(struct.pack("=4Q", 2, 1, 0, 4))  # number, live, place, pools
    overwrite(root, entry + 16, struct.pack("=Q", 2047))
    assert [region["device"] for region in left.start().status()["regions"]] == ["host", "host"]


def test_files_that_it_does_not_know_are_left_alone(left, tmpfs):
    root = region_files(tmpfs)[0]
    later = "tstage.00000000000000ff"
    strangers = [tmpfs / "notes", tmpfs / "tstage.", root.with_suffix(".01")]
    strangers += [tmpfs / f"{later}.{end}" for end in ("terms", "region.1", "region.2.new")]
    for path in strangers:
        path.write_text("precious")
    root.with_suffix(".9").symlink_to("notes")
    before = fingerprint(strangers)
    assert left.start().connect().queue("work").size() == 1
    assert f"{later}.terms" in left.log
    assert fingerprint(strangers) == before


def test_an_interrupted_growth_or_removal_is_finished(left, tmpfs):
    root = region_files(tmpfs)[0]
    whole = set(tmpfs.iterdir())
    shutil.copy(root, root.with_suffix(".3.new"))
    left.start().kill()
    assert set(tmpfs.iterdir()) == whole

    (record,) = tmpfs.glob("*.container.*")
    record.rename(tmpfs / root.name.replace("region.1", "removed"))
    assert left.start().status()["containers"] == []
    assert not list(tmpfs.iterdir())


@needs_root
def test_another_users_files_are_not_adopted(left, tmpfs):
    for path in tmpfs.iterdir():
        os.chown(path, 61001, 61001)
    before = fingerprint(tmpfs.iterdir())
    assert left.start().status()["containers"] == []
    assert fingerprint(tmpfs.iterdir()) == before
