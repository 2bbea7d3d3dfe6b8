"""Writes a user's file: through links, and with the permissions that it has."""

import contextlib
import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


def destination(file: Path) -> Path:
    """Where links lead, even if nothing is there yet."""
    return Path(os.path.realpath(file))


def same(one: Path, other: Path) -> bool:
    """Whether two names, with or without a file yet, lead to one file."""
    try:
        return one.samefile(other)
    except OSError:
        return destination(one) == destination(other)


def write(file: Path, text: str) -> None:
    """In one step wherever a rename can do it, so that a failure leaves the old text. It makes folders."""
    with _writing(file):
        data, status = text.encode(), _status(file)
        if status and not _replaceable(file, status):
            file.write_bytes(data)
        else:
            _replace(destination(file), data, status)


def require_writable(file: Path) -> None:
    """Raise the OSError that `write` would, and change nothing."""
    with _writing(file):
        status = _status(file)
        if status is None:
            _probe(destination(file).parent)
        elif stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        elif not os.access(file, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def require_writable_folder(folder: Path) -> None:
    """Raise an OSError unless files can be made in `folder`, which need not exist yet."""
    with _writing(folder):
        _probe(destination(folder))


def _replaceable(file: Path, status: os.stat_result) -> bool:
    """A rename would remove a device, part a file from its hard links, and ignore that it is read-only."""
    place = destination(file)
    alone = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
    return alone and os.access(place, os.W_OK) and os.access(place.parent, os.W_OK)


def _replace(file: Path, data: bytes, status: os.stat_result | None) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "xb") as stream:
            if status:
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.chown(draft, -1, status.st_gid)
                    os.chown(draft, status.st_uid, -1)
                draft.chmod(stat.S_IMODE(status.st_mode))
            stream.write(data)
        try:
            draft.replace(file)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EPERM):
                raise
            file.write_bytes(data)  # it is mounted into a container, or another's in a sticky folder
    finally:
        draft.unlink(missing_ok=True)


def _probe(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.parents) if _status(each))
    tempfile.TemporaryFile(dir=nearest).close()


def _status(file: Path) -> os.stat_result | None:
    try:
        return file.stat()
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def _writing(file: Path) -> Iterator[None]:
    """Name the user's file in an error, and not a draft."""
    try:
        yield
    except OSError as error:
        raise type(error)(f"cannot write {file}: {error.strerror}") from None
