"""Makes this process and its descendants see an older kernel, or a sandbox.

As a program: seccomp.py NAME[,NAME...] ERRNO|kill COMMAND...
"""

import ctypes
import errno
import os
import platform
import struct
import sys

_ARM = platform.machine() == "aarch64"
_MADVISE, _GETSOCKOPT, _WAITID = (233, 209, 95) if _ARM else (28, 55, 247)

# The call's number, an argument's position and value if that matters, and an old kernel's error.
FACILITIES = {
    "pidfd_open": (434, None, errno.ENOSYS),
    "pidfd_send_signal": (424, None, errno.ENOSYS),
    "P_PIDFD": (_WAITID, (0, 3), errno.EINVAL),
    "clone3": (435, None, errno.ENOSYS),
    "close_range": (436, None, errno.ENOSYS),
    "futex_waitv": (449, None, errno.ENOSYS),
    "MADV_POPULATE_WRITE": (_MADVISE, (2, 23), errno.EINVAL),
    "MADV_COLLAPSE": (_MADVISE, (2, 25), errno.EINVAL),
    "SO_PEERGROUPS": (_GETSOCKOPT, (2, 59), errno.ENOPROTOOPT),
    "membarrier": (283 if _ARM else 324, None, errno.ENOSYS),
    "fallocate": (47 if _ARM else 285, None, errno.EOPNOTSUPP),
    "move_pages": (239 if _ARM else 279, None, errno.ENOSYS),
    "mbind": (235 if _ARM else 237, None, errno.ENOSYS),
    "memfd_create": (279 if _ARM else 319, None, errno.ENOSYS),
    "socket": (198 if _ARM else 41, None, errno.EAFNOSUPPORT),
    "acct": (89 if _ARM else 163, None, errno.ENOSYS),
}

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_KILL, _ERRNO, _ALLOW = 0x80000000, 0x50000, 0x7FFF0000
_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER = 38, 22, 2


def deny(names, error=None):
    """`error` is an errno or "kill". Without one, each fails as on a kernel that lacks it."""
    steps = []
    for name in names:
        number, argument, lacking = FACILITIES[name]
        steps += [(_LOAD, 0, 0, 0), (_JUMP_IF_EQUAL, 0, 3 if argument else 1, number)]
        if argument:
            steps += [(_LOAD, 0, 0, 16 + 8 * argument[0]), (_JUMP_IF_EQUAL, 0, 1, argument[1])]
        steps.append((_RETURN, 0, 0, _KILL if error == "kill" else _ERRNO | (error or lacking)))
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def denying(*names, error=0):
    """The words that run a command without these."""
    return [sys.executable, "-I", __file__, ",".join(names), str(error)]


if __name__ == "__main__":
    deny(sys.argv[1].split(","), "kill" if sys.argv[2] == "kill" else int(sys.argv[2]))
    os.execvp(sys.argv[3], sys.argv[3:])
