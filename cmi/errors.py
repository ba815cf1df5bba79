import errno
import os


class UserError(Exception):
    """Something the user can put right. The message names the file or key and the remedy."""


class Paused(Exception):
    """A training was asked to stop, and has written a checkpoint to continue from."""


class Diverged(UserError):
    """A training's numbers stopped being finite, which would happen again if it were repeated."""


class WorkerError(Exception):
    """A deterministic exception in another process. The message is its traceback."""


def is_disk_full(error: BaseException | None) -> bool:
    """Whether `error` or one of its causes reports a full disk. shutil and SQLite give only the text."""
    if error is None:
        return False
    texts = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "database or disk is full")
    return any(text in str(error) for text in texts) or is_disk_full(error.__cause__ or error.__context__)
