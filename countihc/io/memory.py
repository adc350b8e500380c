"""Tuning of glibc's allocator. It has no effect with another C library."""

import ctypes

_LIBC = ctypes.CDLL(None)
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # The options of `mallopt`.
MIB = 2**20


def reuse_freed_memory() -> None:
    """Retain freed blocks for the next tile's arrays, since page faults cost as much as the computation."""
    if hasattr(_LIBC, "gnu_get_libc_version"):
        for option, size in ((_MMAP_THRESHOLD, 32 * MIB), (_TRIM_THRESHOLD, 96 * MIB), (_TOP_PAD, 16 * MIB)):
            _LIBC.mallopt(option, size)
