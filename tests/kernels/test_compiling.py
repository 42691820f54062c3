"""The disk cache of the CPU kernels."""

import numba
import pytest

from qatkit.kernels.cpu.compiling import compile_loop


def compiled(version=1):
    def loop(address):
        _ = version

    return compile_loop(loop)


def flip_a_bit(data):
    """Damage the machine code, in a file that still unpickles."""
    place = data.find(b"\x7fELF") + 70 if b"\x7fELF" in data else len(data) // 2
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc", "sha256"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", flip_a_bit])
def test_a_damaged_cache_is_rebuilt(suffix, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compiled()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    compiled(2)
    file.write_bytes(damage(file.read_bytes()))
    assert [compiled().cache_hits, compiled().cache_hits, compiled(2).cache_hits] == [0, 1, 1]
