import re
import sys

import numpy as np
import pytest
from support.shell import NOBODY, as_user, document, needs_root, objects, run, tstage

import tstage as library

pytestmark = pytest.mark.usefixtures("served")

DEFINITIONS = {
    "map": (
        "uint8:-1x28,28 int64 --ordered --capacity 7 --memory-limit 1.5M",
        {
            "dtypes": ["uint8", "int64"],
            "shapes": [[-1, 28, 28], None],
            "ordered": True,
            "capacity": 7,
            "memory_limit": 3 << 19,
        },
    ),
    "queue": ("float32:", {"shapes": [[]], "capacity": 0}),
    "feed": ("bool --slow skip", {"slow": "skip", "capacity": 4}),
    "mutex": ("", {"holder": None}),
    "cache": ("float32 --memory-limit 1M", {"memory_limit": 1 << 20, "hits": 0, "full": False}),
    "snapshot": ("--keep 3", {"capacity": 3, "versions": [], "shapes": [[-1], [-1]]}),
    "variable": ("float16:10x784", {"bytes": 15680, "temporary": False}),
}


def containers():
    return {entry["name"]: entry for entry in document()["containers"]}


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_object_is_created_twice_and_removed_once(kind):
    words, expected = DEFINITIONS[kind]
    for _ in range(2):
        assert tstage("create", kind, "x", *words.split()).stdout == ""
    assert (expected | {"kind": kind}).items() <= objects()["x"].items()
    tstage("rm", "x")
    assert objects() == {}
    assert "'x'" in tstage("rm", "x", status=4).stderr
    assert tstage("rm", "--force", kind, "x").stderr == ""


def test_created_queue_is_the_one_that_python_defines(client):
    tstage("create", "queue", "q", "int64:-1", "--capacity=2")
    queue = client.queue("q", ["int64"], shapes=[(-1,)], capacity=2)
    queue.put([np.arange(3)])
    assert objects()["q"]["size"] == 1
    tstage("rm", "queue", "q")
    with pytest.raises(library.NotFound):
        queue.get()


def test_created_cache_and_snapshot_are_those_that_python_defines(client):
    tstage("create", "cache", "c", "int64:-1", "--memory-limit=1M")
    tstage("create", "snapshot", "s", "--keep=2")
    cache = client.cache("c", ["int64"], shapes=[(-1,)], memory_limit="1M")
    snapshot = client.snapshot("s", keep=2)
    assert cache.put("key", [np.arange(3)]) and snapshot.publish(np.arange(4)) == 1
    (entry,), (_, version) = cache.get("key"), snapshot.latest(copy=False)
    assert "is a cache, not a snapshot" in tstage("rm", "snapshot", "c", status=5).stderr
    tstage("rm", "cache", "c")
    tstage("rm", "snapshot", "s")
    for call in (lambda: cache.get("key"), snapshot.latest):
        with pytest.raises(library.NotFound):
            call()
    assert (np.asarray(entry).tolist(), version.tolist()) == ([0, 1, 2], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("cache x", "needs a TYPE"),
        ("cache x int8 --capacity=1", "does not apply to a cache"),
        ("snapshot x --keep=0", "1 version or more"),
        ("snapshot x --keep=257", "256"),
        ("snapshot x --memory-limit=1M", "does not apply to a snapshot"),
    ],
)
def test_create_refuses_a_bad_cache_or_snapshot(words, reason):
    assert reason in tstage("create", *words.split(), status=2).stderr
    assert objects() == {}


def test_another_definition_exits_with_5_and_shows_both():
    tstage("create", "queue", "q", "uint8")
    message = tstage("create", "queue", "q", "int32", status=5).stderr
    assert "uint8" in message
    assert "int32" in message


@pytest.mark.parametrize(
    ("words", "option", "default", "other"),
    [
        ("feed x int8", "--capacity", "4", "8"),
        ("feed x int8", "--slow", "block", "skip"),
        ("map x int8", "--capacity", "0", "8"),
        ("snapshot x", "--keep", "1", "2"),
        ("queue x int8", "--memory-limit", "0", "1K"),
        ("cache x int8", "--memory-limit", "0", "1K"),
        ("variable x int8:", "--colocation", "strict", "warn"),
        ("mutex x", "--colocation", "strict", "warn"),
        ("container x", "--quota", "0", "1G"),
    ],
)
def test_an_option_has_to_hold_even_if_it_is_the_default(words, option, default, other):
    for has, asked in ((default, other), (other, default)):
        for value, status in ((has, 0), (asked, 5), (has, 0)):
            tstage("create", *words.split(), option, value, status=status)
        tstage("rm", *words.split()[:2])


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        ("feed", "capacity", 0),
        ("feed", "capacity", 65536),
        ("queue", "capacity", -1),
        ("queue", "capacity", 2**63),
        ("map", "memory_limit", 2**63),
        ("feed", "slow", "SKIP"),
        ("map", "colocation", "loose"),
        ("map", "device", "moon"),
    ],
)
def test_create_refuses_what_python_refuses(client, kind, option, value):
    with pytest.raises(library.InvalidArgument):
        getattr(client, kind)("x", ["int8"], **{option: value})
    tstage("create", kind, "x", "int8", f"--{option.replace('_', '-')}={value}", status=2)
    assert objects() == {}


def test_rm_spares_an_object_of_another_kind():
    tstage("create", "mutex", "x")
    assert "is a mutex, not a map" in tstage("rm", "--force", "map", "x", status=5).stderr
    assert "x" in objects()


@pytest.mark.parametrize("words", ["x", "queue x"])
def test_rm_in_a_container_that_is_gone_does_not_create_it(monkeypatch, words):
    assert "no container 'job'" in tstage("rm", "--container=job", *words.split(), status=4).stderr
    monkeypatch.setenv("TSTAGE_CONTAINER", "job")
    assert tstage("rm", "--force", *words.split()).stderr == ""
    assert containers() == {}


def test_container_has_its_quota_and_takes_its_objects_with_it(monkeypatch):
    for _ in range(2):
        tstage("create", "container", "job", "--quota", "64MiB")
    tstage("create", "container", "job", "--quota", "1G", status=5)
    assert containers()["job"]["quota"] == 64 << 20
    tstage("create", "--container=job", "variable", "big", "uint8:1024x1024x128", status=7)
    monkeypatch.setenv("TSTAGE_CONTAINER", "job")
    tstage("create", "mutex", "m")
    assert objects()["m"]["container"] == "job"
    tstage("rm", "job", status=4)
    tstage("rm", "container", "job")
    assert (containers(), objects()) == ({}, {})
    tstage("rm", "container", "job", status=4)
    tstage("status", "--container", "job", status=4)


@needs_root
def test_container_admits_its_owner_and_group_only(spawn, public, monkeypatch):
    monkeypatch.setenv("TSTAGE_SOCKET", str(public / "s"))
    spawn("tstaged", "--group", "4100")
    tstage("wait")
    tstage("create", "container", "job", "--owner", "nobody", "--group", "4200")
    assert (containers()["job"]["owner"], containers()["job"]["group"]) == (NOBODY, 4200)

    lock = ["tstage", "create", "--container=job", "mutex", "m"]
    run(*as_user(NOBODY, 4100), *lock)
    run(*as_user(4001, 4100, 4200), *lock)
    run(*as_user(4002, 4100), *lock, status=6)
    assert "job" not in run(*as_user(4002, 4100), "tstage", "status").stdout
    run(*as_user(4002, 4100), "tstage", "create", "container", "c", "--owner=0", status=6)
    run(*as_user(4003), "tstage", "wait", status=6)
    advice = run(*as_user(4003), "tstage", "doctor", status=1).stdout
    assert f'usermod -aG "$(stat -c %G {public}/s)"' in advice


def test_wait_returns_when_the_broker_arrives(spawn, public, monkeypatch):
    monkeypatch.setenv("TSTAGE_SOCKET", str(public / "s"))
    waiter = spawn("tstage", "wait")
    assert str(public) in tstage("wait", "--timeout", "0.1", status=124).stderr
    assert waiter.poll() is None
    spawn("tstaged")
    assert waiter.wait() == 0


def test_wait_returns_when_the_name_appears_and_creates_nothing(spawn):
    for_container = spawn("tstage", "wait", "--container", "job")
    for_object = spawn("tstage", "wait", "--container", "job", "q")
    impatient = ["wait", "--container=job", "q", "--timeout", "100ms"]
    assert "no container 'job'" in tstage(*impatient, status=124).stderr
    assert (for_container.poll(), containers()) == (None, {})
    tstage("create", "container", "job", "--quota=1G")
    assert "no 'q'" in tstage(*impatient, status=124).stderr
    assert (for_container.wait(), for_object.poll()) == (0, None)
    tstage("create", "--container=job", "queue", "q", "uint8")
    assert for_object.wait() == 0


@pytest.mark.parametrize("container", ["", "other"])
def test_wait_looks_in_the_container_that_create_uses(monkeypatch, container):
    monkeypatch.setenv("TSTAGE_CONTAINER", container)
    tstage("create", "mutex", "m")
    tstage("wait", "m", "--timeout=0")


def test_wait_finds_the_default_container_from_a_user_namespace():
    # As in a rootless container, the broker knows this user by another number.
    inside = ["unshare", "--map-user=4321"]
    if run(*inside, "true", status=None).returncode:
        pytest.skip("user namespaces are not allowed here")
    run(*inside, "tstage", "create", "mutex", "m")
    run(*inside, "tstage", "wait", "m", "--timeout=0")


@pytest.mark.parametrize("time", ["0", "2.5", ".5s", "100ms", "10M", "1h", "1d", " 30 s", "30\r"])
def test_times_are_read_as_people_write_them(time):
    tstage("wait", "--timeout", time)


def test_placed_container_and_object_show_their_device_and_violations():
    tstage("create", "container", "job", "--device=numa:0")
    tstage(
        "create", "--container=job", "queue", "q", "bool", "--device=numa:0", "--colocation=warn"
    )
    page = tstage("status").stdout
    assert "placed on numa:0" in page
    assert re.search(r"^q +numa:0 +warn +0$", page, re.M)
    assert 'colocation_violations_total{container="job",object="q"' in tstage("metrics").stdout


def test_check_covers_every_container_or_the_one_named():
    assert tstage("check").stdout == "no containers: ok\n"
    for name in "ab":
        tstage("create", "--container", name, "queue", "q", "uint8")
    assert sorted(tstage("check").stdout.splitlines()) == ["a: ok", "b: ok"]
    assert tstage("check", "--container=b").stdout == "b: ok\n"
    tstage("check", "--container=c", status=4)


def test_check_exits_with_8_on_damage_and_goes_on_to_the_others():
    program = """if True:
        import ctypes, os, numpy, tstage
        client = tstage.connect(container="a")
        tensor = client.empty((4096,), "uint8")
        address = numpy.asarray(tensor).ctypes.data
        client.queue("q", ["uint8"]).put([tensor])
        ctypes.memset(address - 256, 0xA5, 256)  # an underrun, into the allocator's records
        os._exit(0)
    """
    run(sys.executable, "-c", program)
    tstage("create", "--container=b", "mutex", "m")
    assert sorted(tstage("check", status=8).stdout.splitlines()) == ["a: damaged", "b: ok"]
