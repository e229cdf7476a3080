"""Starting a process whose files other users cannot open, even for a moment.

A umask is not enough for Triton: right after it creates a region in /dev/shm, it calls
`fchmod(fd, 0o644)`. Changing the mode back would be too late, as a user who opened the region in
between could go on reading prompts from it. So a seccomp filter makes that one call do nothing.
"""

import ctypes
import os
import platform
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jackstay.models.progress import report

# The kernel's AUDIT_ARCH value and the number of `fchmod`, on the two machines that Triton runs on.
_FCHMOD = {"x86_64": (0xC000003E, 91), "aarch64": (0xC00000B7, 52)}
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
# Classic BPF over `struct seccomp_data`: see seccomp(2).
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _SECOND_ARGUMENT_OFFSET = 0, 4, 24
_SKIP_AND_SUCCEED, _ALLOW = 0x00050000, 0x7FFF0000


def start_with_private_files(command: list[str], **options: Any) -> subprocess.Popen[str]:
    def start() -> subprocess.Popen[str]:
        try:
            _ignore_fchmod_to_0644()
        except OSError as error:
            report(
                f"Warning: this kernel takes no seccomp filter ({error.strerror}), so another user "
                "of this machine could open Triton's shared memory and read prompts from it."
            )
        return subprocess.Popen(command, umask=0o077, **options)

    # A filter cannot be removed. It binds only the thread that adds it, and that thread's children.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(start).result()


def _ignore_fchmod_to_0644() -> None:
    arch, number = _FCHMOD[platform.machine()]
    instructions = [  # code, how many to skip if equal, how many if not, operand
        (_LOAD_WORD, 0, 0, _ARCH_OFFSET),
        (_JUMP_IF_EQUAL, 0, 5, arch),
        (_LOAD_WORD, 0, 0, _NUMBER_OFFSET),
        (_JUMP_IF_EQUAL, 0, 3, number),
        (_LOAD_WORD, 0, 0, _SECOND_ARGUMENT_OFFSET),
        (_JUMP_IF_EQUAL, 0, 1, 0o644),
        (_RETURN, 0, 0, _SKIP_AND_SUCCEED),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = ctypes.create_string_buffer(
        struct.pack("HP", len(instructions), ctypes.addressof(code))
    )
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)  # Without this, only root may add a filter.
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def _prctl(option: int, first: int, second: int = 0) -> None:
    arguments = map(ctypes.c_ulong, (first, second, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(option, *arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
