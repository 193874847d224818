"""The C library is made to report pages of 64 KiB, as on Grace. The kernel's are what they were."""

import json
import os
import sys

import pytest
from support.pages import KIB, MIB
from support.shell import library_from, needs, run

from . import tour

SYSCONF = """
#include <dlfcn.h>
#include <unistd.h>
long sysconf(int name)
{
    return name == _SC_PAGESIZE ? 65536 : ((long (*)(int))dlsym(RTLD_NEXT, "sysconf"))(name);
}
"""

ALLOCATE = """
import json, numpy, tstage
with tstage.Broker() as broker, broker.connect() as client:
    held = [client.empty(size, "uint8") for size in (5 << 20, 511 << 20)]
    print(json.dumps([numpy.asarray(held[1]).ctypes.data, client.status()["regions"]]))
"""

pytestmark = needs("cc")


@pytest.fixture(scope="module")
def large_pages(tmp_path_factory):
    return os.environ | {"LD_PRELOAD": library_from(SYSCONF, tmp_path_factory.mktemp("pages"))}


def test_all_works(large_pages):
    run(sys.executable, tour.__file__, env=large_pages)


def test_no_region_claims_transparent_pages_of_2_mib_and_a_large_one_is_aligned(large_pages):
    address, regions = json.loads(run(sys.executable, "-c", ALLOCATE, env=large_pages).stdout)
    assert address % (512 * MIB) < MIB
    kinds = {(each["pages"], each["page_size"]) for each in regions if each["pages"] != "hugetlb"}
    assert kinds and kinds <= {("normal", 64 * KIB), ("transparent", 512 * MIB)}
