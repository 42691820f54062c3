"""Writing files so that a failure leaves the old ones as they were."""

import contextlib
import errno
import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from qatkit.support.errors import QuantizationError, warn

NO_ROOM = {
    errno.ENOSPC: "free some space on its disk",
    errno.EDQUOT: "free some space within your quota",
    errno.EFBIG: "raise the limit on a file's size (ulimit -f), or use another disk",
}
_ADVICE: dict[int | None, str] = {errno.EACCES: "check its permissions, and close any program that has it open"}
_ADVICE.update(NO_ROOM.items())
_SEAL = b"# Written by qatkit, which replaces this file unless you edit it: "
_FRONT_MATTER = b"---\n"
_OWNER, _WORK = "owner.lock", "work"


def destination(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise QuantizationError(f"path must be a file name, not {type(path).__name__}")
    path = Path(path)
    if path.is_dir():
        raise QuantizationError(f"{path} is a folder; give the name of a file")
    if not path.parent.is_dir():
        raise QuantizationError(f"the folder {path.parent} does not exist; create it first")
    return path


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Raise the system's refusals as a failure to write ``path``."""
    try:
        yield
    except OSError as error:
        advice = f"; {_ADVICE[error.errno]}" if error.errno in _ADVICE else ""
        raise QuantizationError(f"could not write {path}: {error.strerror or error}{advice}") from error


def _scratch_prefix() -> str:
    """Name this machine, since a lock on a shared disk may not show on the others."""
    return f".qatkit-{zlib.crc32(platform.node().encode()):08x}-"


def clear_leftovers(parent: Path | None = None) -> None:
    """Delete the scratch folders of processes that were killed. A living process holds its folder's lock."""
    import filelock

    for folder in Path(parent or tempfile.gettempdir()).glob(f"{_scratch_prefix()}*"):
        with contextlib.suppress(OSError):  # It is in use, or another user's.
            if not folder.is_symlink() and (folder / _WORK).exists():
                filelock.FileLock(folder / _OWNER).acquire(blocking=False).lock.release()
                shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary folder. Windows deletes no open file, which must not fail the work or hide an error."""
    import filelock

    clear_leftovers(parent)
    with (
        tempfile.TemporaryDirectory(prefix=_scratch_prefix(), dir=parent, ignore_cleanup_errors=True) as folder,
        filelock.FileLock(Path(folder, _OWNER)),
    ):
        (work := Path(folder, _WORK)).mkdir()  # Only now can another process take the folder for a leftover.
        yield work


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a temporary folder on the file system of ``path``, from which a rename is atomic."""
    with writing(path), scratch(path.parent) as folder:
        yield folder


def require_room(folder: Path) -> None:
    """Raise if the files in a scratch folder can't grow. A library that failed to write one may not say why."""
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("ab") as file:
            file.write(bytes(1 << 16))


@contextlib.contextmanager
def locked(lock: Path, refusal: str) -> Iterator[None]:
    """Keep other processes out. The system holds the lock, so it ends with its process, however that ends."""
    import filelock

    with writing(lock):
        try:
            held = filelock.FileLock(lock).acquire(blocking=False)
        except filelock.Timeout as error:
            raise QuantizationError(refusal) from error
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # On Windows, releasing it deletes it.
                lock.unlink()


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sealed(text: str) -> bytes:
    """Return a text under a comment with its checksum, by which a later run can tell that nobody has edited it.

    Markdown's front matter has to come first, and so holds the comment.
    """
    data = text.encode()
    start = _FRONT_MATTER if data.startswith(_FRONT_MATTER) else b""
    return start + _SEAL + f"{zlib.crc32(data):08x}\n".encode() + data.removeprefix(start)


def is_sealed(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if (data := file.read(len(_FRONT_MATTER + _SEAL))).startswith((_SEAL, _FRONT_MATTER + _SEAL)):
            before, _, rest = (data := data + file.read()).partition(_SEAL)
            return data == sealed((before + rest.partition(b"\n")[2]).decode(errors="replace"))
    return False


def publish(written: Path, path: Path) -> None:
    """Move a finished file into place. A sealed one, which users may edit, replaces only another with a whole seal."""
    if os.path.lexists(path) and is_sealed(written) and not is_sealed(path):
        warn(f"{path} is not as qatkit wrote it, so it was kept; delete it to get a new one")
        return
    sync(written)
    os.replace(written, path)


def publish_all(folder: Path, path: Path) -> None:
    """Move a folder's files beside ``path``, and the one of that name last, since it refers to the others."""
    with writing(path):
        for file in sorted(folder.iterdir(), key=lambda file: file.name == path.name):
            publish(file, path.with_name(file.name))


def write(path: Path, data: bytes) -> None:
    with scratch_beside(path) as folder:
        (folder / path.name).write_bytes(data)
        publish(folder / path.name, path)


def write_tensors(tensors: dict[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    with scratch_beside(path) as folder:
        try:
            save_file(tensors, folder / path.name, metadata)
        except SafetensorError as error:
            raise QuantizationError(f"could not write {path}: {error}") from error
        publish(folder / path.name, path)
