"""Running the programs as a user at a shell would."""

import json
import os
import shutil
import subprocess

import pytest

from .processes import PATIENCE

NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def run(*command, status=0, timeout=PATIENCE, **options):
    """Runs a command and insists on its exit status, unless that is None."""
    done = subprocess.run(
        command, capture_output=True, errors="surrogateescape", timeout=timeout, **options
    )
    assert status in (None, done.returncode), (
        f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    )
    return done


def library_from(source, folder):
    """Compiles C source for LD_PRELOAD, and returns the library's path."""
    library = str(folder / "preloaded.so")
    run("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, "-xc", "-", input=source)
    return library


def tstage(*arguments, **options):
    return run("tstage", *arguments, **options)


def document(*arguments):
    return json.loads(tstage("status", "--json", *arguments).stdout)


def objects(*arguments):
    return {entry["name"]: entry for entry in document(*arguments)["objects"]}


def as_user(uid, *groups):
    """The words that run a command as another user."""
    listed = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", listed]


def in_own_mounts(script, *arguments, **options):
    """Runs a bash script whose mounts nobody else sees."""
    unshare = ["unshare", "--mount"] + (["--map-root-user"] if os.geteuid() else [])
    if run(*unshare, "true", status=None).returncode:
        pytest.skip("mount namespaces are not allowed here")
    return run(*unshare, "bash", "-euc", script, "bash", *arguments, **options)
