"""Gives a machine its own view of the file system. Call only in a mount namespace of its own."""

import ctypes
import os
import stat
import struct
from pathlib import Path

# Under /tmp, because every other folder is read-only by the time they are made.
HOME = Path("/tmp/node-home")
WORK = Path("/tmp/node-work")

_MS_BIND, _MS_REC = 0x1000, 0x4000
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _ATTR_READ_ONLY = 442, -100, 0x8000, 1


def isolate(private: Path, hidden: list[Path], visible: list[Path], stack_folder: Path) -> None:
    """Make `private` the /tmp, and all else read-only. `visible` paths survive under `hidden` ones."""
    # Descriptors still lead to these once their parents are covered. Parents come before children.
    handles = {path: os.open(path, os.O_PATH) for path in sorted(set(visible))}
    private_handle = os.open(private, os.O_PATH)
    _set_read_only(Path("/"), True, _AT_RECURSIVE)
    # A nested user namespace is set up by writing to /proc.
    _set_read_only(Path("/proc"), False)
    for folder in [*hidden, Path("/dev/shm")]:
        _cover(folder)
    bind(f"/proc/self/fd/{private_handle}", Path("/tmp"))
    _set_read_only(Path("/tmp"), False)
    for path, handle in handles.items():
        _restore(path, handle)
    # It holds every machine's files and secrets, and TMPDIR may have put it anywhere.
    _cover(stack_folder)
    for handle in (private_handle, *handles.values()):
        os.close(handle)


def bind(source: Path | str, target: Path) -> None:
    _call("mount", target, os.fsencode(source), bytes(target), None, ctypes.c_ulong(_MS_BIND | _MS_REC), None)


def _cover(folder: Path) -> None:
    if folder.is_dir() and folder != Path("/"):
        _call("mount", folder, b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(0), None)


def _restore(path: Path, handle: int) -> None:
    original = os.fstat(handle)
    if path.exists() and os.path.samestat(path.stat(), original):
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISDIR(original.st_mode):
        target.mkdir(exist_ok=True)
    else:
        target.touch()
    bind(f"/proc/self/fd/{handle}", target)


def _set_read_only(path: Path, read_only: bool, flags: int = 0) -> None:
    # Unlike a remount, mount_setattr (Linux 5.12) reaches the mounts below. Older C libraries lack it.
    change = (_ATTR_READ_ONLY, 0) if read_only else (0, _ATTR_READ_ONLY)
    attributes = struct.pack("4Q", *change, 0, 0)
    number, base, how, size = map(ctypes.c_long, (_SYS_MOUNT_SETATTR, _AT_FDCWD, flags, len(attributes)))
    _call("syscall", path, number, base, bytes(path), how, attributes, size)


def _call(function: str, path: Path, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot change the mount: {os.strerror(code)}", str(path))
