"""One file of weights for several graphs."""

import hashlib
from pathlib import Path

_ALIGNMENT = 64


class SharedData:
    """Holds equal tensors once."""

    def __init__(self, path: Path) -> None:
        self.path, self._offsets = path, dict[bytes, int]()
        path.write_bytes(b"")

    def offset_of(self, data: bytes) -> int:
        if (key := hashlib.sha256(data).digest()) not in self._offsets:
            with self.path.open("ab") as file:
                self._offsets[key] = file.tell()
                file.writelines((data, bytes(-len(data) % _ALIGNMENT)))
        return self._offsets[key]
