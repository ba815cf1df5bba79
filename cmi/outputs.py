"""Writes output files for users, and never replaces a file that they made or corrected.

A receipt, named by the digest of a file's name and contents, proves that cmi wrote exactly that file. It is
written before the file, so the proof survives a kill, and workers need no shared state.
"""

import hashlib
import os

from cmi.files import whole_file
from cmi.remote import AnyPath

RECEIPTS = ".cmi-receipts"


def write_output(path: AnyPath, data: bytes, provenance: bytes = b"") -> bool:
    """Returns False, and leaves the file as it is, if it is protected. The receipt holds `provenance`."""
    previous, current = _find_receipt(path), _get_receipt_path(path, data)
    if previous and previous != current and not previous.exists():
        return False
    _write_file(current, provenance)
    if previous != current:
        _write_file(path, data)
        if previous:
            previous.unlink(missing_ok=True)
    return True


def remove_output(path: AnyPath) -> bool:
    """Returns False, and leaves the file as it is, if it is protected."""
    if receipt := _find_receipt(path):
        if not receipt.exists():
            return False
        path.unlink(missing_ok=True)
        receipt.unlink(missing_ok=True)
    return True


def is_protected(path: AnyPath) -> bool:
    """Whether `path` is a file that cmi did not write, or that has changed since."""
    receipt = _find_receipt(path)
    return receipt is not None and not receipt.exists()


def adopt_output(path: AnyPath) -> None:
    """Record an existing file as written by cmi."""
    if receipt := _find_receipt(path):
        _write_file(receipt, b"")


def read_provenance(path: AnyPath) -> bytes:
    """What `write_output` recorded with this file. Empty for any other file."""
    receipt = _find_receipt(path)
    return receipt.read_bytes() if receipt and receipt.exists() else b""


def _find_receipt(path: AnyPath) -> AnyPath | None:
    """Where the receipt of the file's present contents would be. None if there is no file."""
    return _get_receipt_path(path, path.read_bytes()) if path.exists() else None


def _get_receipt_path(path: AnyPath, data: bytes) -> AnyPath:
    digest = hashlib.sha256(os.fsencode(path.name) + b"\0")
    digest.update(data)
    return path.parent / RECEIPTS / f".{digest.hexdigest()[:32]}"


def _write_file(path: AnyPath, data: bytes) -> None:
    with whole_file(path, durable=False) as partial:
        partial.write_bytes(data)
