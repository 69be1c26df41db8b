"""Keeps compiled kernels on disk. A failure here costs only the time to compile again."""

import contextlib
import hashlib
import os
import pathlib
import secrets
import stat

MOST_BYTES = 512 << 20
_SUFFIX = ".kernel"


def named_folder() -> str | None:
    return os.environ.get("JAX_NA_CACHE_DIR") or None


def folder() -> pathlib.Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(named_folder() or os.path.join(caches, "jax_na"))


def read(key: str) -> bytes | None:
    """Returns None if the entry is missing or damaged.

    In the default folder, an entry that another user could have written counts as missing.
    """
    path = folder() / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            if not (named_folder() or _is_private(os.fstat(file.fileno()))):
                return None
            checksum, content = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # which puts off its eviction
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    """Other processes see the whole entry or none of it."""
    partial = folder() / f"{key}.{secrets.token_hex(8)}{_SUFFIX}"
    permitted = 0o777 if named_folder() else 0o700
    with contextlib.suppress(OSError):
        folder().mkdir(permitted, parents=True, exist_ok=True)
        partial.touch(permitted & 0o666, exist_ok=False)
        try:
            partial.write_bytes(_checksum(key, content) + content)
            partial.replace(folder() / (key + _SUFFIX))
        finally:
            partial.unlink(missing_ok=True)
        _evict()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(file: os.stat_result) -> bool:
    return file.st_uid == os.geteuid() and not file.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _evict() -> None:
    """Deletes the least recently used entries until the rest fit."""
    entries = []
    for path in folder().glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
            found = path.stat()
            entries.append((found.st_mtime, found.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
