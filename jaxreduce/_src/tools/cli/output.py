"""The files that `bench` writes. A symbolic link stands for its target."""

import contextlib
import os
import stat
import tempfile
import uuid
from pathlib import Path


def why_not_writable(path: str) -> str | None:
    target = Path(os.path.realpath(path))
    try:
        if path.endswith(os.sep) or target.is_dir():
            return "it names a folder"
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(os.stat(path).st_mode):
                return "it is not a regular file"
            if not os.access(target, os.W_OK):
                return "it is read-only"
    except OSError as error:
        return error.strerror
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        return f"no file can be created in {target.parent} ({error.strerror})"
    return None


def replace(path: Path, text: str) -> None:
    """A failure leaves the old file whole. The new one gets its permissions and owner."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".jaxreduce-{uuid.uuid4().hex}")
    try:
        draft.write_text(text)
        if target.exists():
            old = target.stat()
            for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.chown(draft, *owner)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(target)
    except OSError as error:
        raise OSError(f"can't write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
