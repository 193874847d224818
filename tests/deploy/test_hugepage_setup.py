"""deploy/hugepages on the real pools, with its records and mounts in a namespace of their own."""

import re
from pathlib import Path

import pytest
from support.build import ROOT
from support.pages import MIB, Pool
from support.shell import NOBODY, as_user, in_own_mounts, needs, needs_root, run

SCRIPT = ROOT / "deploy/hugepages"
PAGES = Pool(2 * MIB)
POOL = PAGES.folder
NODE_POOL = Path("/sys/devices/system/node/node0/hugepages/hugepages-2048kB")

pytestmark = [
    needs("hugeadm"),
    pytest.mark.skipif(not NODE_POOL.exists(), reason="node 0 has no pool of 2 MiB pages"),
]


@pytest.fixture
def as_administrator(public):
    """Runs a script, in which `show` prints how many pages the pool has gained."""
    before = PAGES.settings()
    try:
        (POOL / "nr_hugepages").write_text(str(before[0]))
    except OSError as error:
        pytest.skip(f"the pools cannot be changed here: {error}")
    prelude = f"""
        mount -t tmpfs none /run
        hugepages=$1
        reserved() {{ echo $(($(<{POOL}/nr_hugepages) - $(<{POOL}/surplus_hugepages))); }}
        show() {{ echo "gained $(($(reserved) - {before[0]}))"; }}
    """
    yield lambda script, **options: in_own_mounts(prelude + script, SCRIPT, cwd=public, **options)
    PAGES.restore(before)


def gains(done):
    return [int(count) for count in re.findall(r"^gained (\S+)$", done.stdout, re.M)]


@needs_root
@pytest.mark.parametrize("where", ["", "--node 0"])
def test_second_run_adds_nothing_and_undo_restores_what_others_had(as_administrator, where):
    done = as_administrator(f"""
        echo $(($(reserved) + 3)) >{POOL}/nr_hugepages
        echo 11 >{POOL}/nr_overcommit_hugepages
        for size in 16M 16MiB '0.03 g' 3m; do "$hugepages" {where} "$size"; show; done
        grep -qx 11 {POOL}/nr_overcommit_hugepages
        "$hugepages" --undo --dry-run; show
        "$hugepages" --undo; show
        "$hugepages" --undo; show
    """)
    assert gains(done) == [11, 11, 19, 5, 5, 3, 3]
    assert PAGES.settings()[1] == 11
    assert done.stdout.count("nothing to undo") == 1


@needs_root
def test_owners_broker_gets_reserved_pages_on_the_mount(as_administrator):
    done = as_administrator(f"""
        for _ in 1 2; do "$hugepages" --mount "a b" --owner nobody 128M; done
        grep -c "$PWD/a" /proc/mounts | sed s/^/mounts=/
        {" ".join(as_user(NOBODY))} tstage run --pages huge --hugetlbfs "$PWD/a b" -- \\
            sh -c 'tstage create variable w uint8:4096 && tstage status'
        "$hugepages" --undo; show
        ls
    """)
    assert "mounts=1\n" in done.stdout
    assert "in 2M hugetlb pages" in done.stdout
    assert done.stdout.endswith("gained 0\nbin\n")


@needs_root
def test_busy_mount_stops_the_undo_which_can_be_repeated(as_administrator):
    done = as_administrator("""
        "$hugepages" --mount pages 4M
        (cd pages && ! "$hugepages" --undo); show
        "$hugepages" --undo; show
    """)
    assert gains(done) == [2, 0]
    assert "stop the broker" in done.stderr


@needs_root
def test_folder_with_files_is_not_hidden_by_a_mount(as_administrator):
    before = PAGES.settings()
    assert "not an empty folder" in as_administrator('"$hugepages" --mount bin 4M', status=1).stderr
    assert PAGES.settings() == before


@needs_root
def test_shortfall_is_reported_with_the_numbers(as_administrator):
    # A real one would take all the memory there is. /dev/null stands for a kernel that gives
    # nothing, and counts as a pool of 0.
    script = f"""
        mount --bind /dev/null /proc/sys/vm/compact_memory
        mount -t tmpfs none {NODE_POOL}
        ln -s /dev/null {NODE_POOL}/nr_hugepages
        echo 0 >{NODE_POOL}/surplus_hugepages
        "$hugepages" --node 0 8M
    """
    message = as_administrator(script, status=7).stderr
    assert "gave 0 of 4 pages of 2M on node 0" in message
    assert "hugepagesz=2M hugepages=4" in message


def test_dry_run_shows_the_changes_and_makes_none(tmp_path):
    before = PAGES.settings()
    plan = run(SCRIPT, "--dry-run", "--mount", tmp_path / "pages", "64M").stdout
    assert re.search(r"^\+ hugeadm .*--pool-pages-min 2048K:\d+$", plan, re.M)
    assert "+ mount -t hugetlbfs -o pagesize=2M," in plan
    assert PAGES.settings() == before
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(
    not POOL.with_name("hugepages-1048576kB").exists(), reason="this host has no 1 GiB pages"
)
def test_size_is_rounded_up_to_gigabyte_pages():
    pool = NODE_POOL.with_name("hugepages-1048576kB") / "nr_hugepages"
    plan = run(SCRIPT, "--dry-run", "--page-size=1g", "--node=0", "1.5G").stdout
    assert plan == f"+ echo {int(pool.read_text()) + 2} > {pool}\n"


def test_nodes_can_be_listed_as_the_kernel_does():
    plan = run(SCRIPT, "--dry-run", "--node=0", "4M").stdout
    assert run(SCRIPT, "--dry-run", "--node=0-0, 0", "4M").stdout == plan * 2


def test_sizes_are_read_as_the_broker_reads_them():
    plan = run(SCRIPT, "--dry-run", "512M").stdout
    for size in (".5G", " 512 mib", "512M\r", "536870912"):
        assert run(SCRIPT, "--dry-run", size).stdout == plan
    assert "no size" in run(SCRIPT, "--dry-run", "5 12M", status=2).stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "one SIZE"),
        ("lots", "no size"),
        ("512", "not pages"),
        ("1.5", "give '1.5' a unit"),
        ("999T", "95%"),
        ("99999999999999T", "too large"),
        ("--node 9999 2M", "no node"),
        ("--node ../.. 2M", "no node"),
        ("--node 1-0 2M", "no node"),
        ("--node , 2M", "no node"),
        ("--node 0-9999 2M", "there is no node"),
        ("--owner nobody 2M", "needs --mount"),
        ("--page-size 4K 2M", "2M or 1G"),
        ("--mount pages --owner no-such-user 2M", "no such user"),
        ("--mount= 2M", "needs a value"),
        ("--undo --node 0", "undoes everything"),
    ],
)
def test_bad_usage_is_refused_with_its_cause(words, cause):
    assert cause in run(SCRIPT, "--dry-run", *words.split(), status=2).stderr
