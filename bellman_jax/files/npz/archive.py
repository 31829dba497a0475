"""The .npz container: a header of JSON beside plain arrays. docs/files.md defines it."""

import json
import math
import struct
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bellman_jax.core import memory
from bellman_jax.core.pytrees import Shape
from bellman_jax.files.faults import quoted

FORMAT, VERSION = "bellman_jax", 1

# The most that each method can expand its input.
_MOST_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, tokenize.TokenError, EOFError, OSError, RuntimeError)
_KIND_NAMES = {"f": "float32 or float64", "i": "integers", "b": "booleans", "fi": "numbers"}


def write_archive(stream: BinaryIO, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Writes the `header` and those `arrays` that are not None."""
    arrays = {name: np.asarray(array) for name, array in arrays.items() if array is not None}
    header = {"format": FORMAT, "version": VERSION, **header, "arrays": list(arrays)}
    np.savez(stream, header=np.bytes_(json.dumps(header)), **arrays)


class Archive:
    """The contents of a file, which are checked as they are taken out."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as stream:
            try:
                with zipfile.ZipFile(stream) as zipped:
                    _check_sizes(zipped.infolist(), path)
                    self._header = _read_header(zipped)
                    names = self.setting("arrays", list)
                    if sorted(zipped.namelist()) != sorted(f"{name}.npy" for name in ("header", *names)):
                        raise ValueError("the file is damaged: its arrays are not those that its header lists")
                    self._arrays = {str(name): _read_array(zipped, f"{name}.npy") for name in names}
            except _DAMAGE as error:
                raise ValueError(f"the file is damaged, or is not an .npz file: {quoted(error)}") from None
        self._sizes: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def setting(self, name: str, kind: type, required: bool = True) -> Any:
        """An entry of the header."""
        value = self._header.get(name)
        if type(value) is not kind and (required or value is not None):
            raise ValueError(f"the header's {name} must be a {kind.__name__}; got {quoted(value)}")
        return value

    def shape(self, name: str) -> Shape:
        """The shape of an array that is still here."""
        if name not in self._arrays:
            raise ValueError(f"the array {name} is missing")
        return self._arrays[name].shape

    def take(
        self, name: str, kind: str, axes: str, batch: Shape, *, required: bool = True, shared: bool = False
    ) -> Any:
        """An array of a dtype of `kind`, with the `batch` axes and then `axes`.

        A capital stands for the same size in all arrays, and a small letter for any. A `shared` array may
        have batch axes that only broadcast to `batch`.
        """
        if name not in self._arrays and not required:
            return None
        shape, array = self.shape(name), self._arrays.pop(name)
        if array.dtype.kind not in kind or (array.dtype.kind == "f" and array.itemsize not in (4, 8)):
            raise ValueError(f"the array {name} must hold {_KIND_NAMES[kind]}; got {array.dtype}")
        own, core = shape[: max(0, len(shape) - len(axes))], shape[max(0, len(shape) - len(axes)) :]
        sizes = tuple(
            self._sizes.setdefault(axis, size) if axis.isupper() else size
            for axis, size in zip(axes, core, strict=False)
        )
        broadcasts = len(own) <= len(batch) and all(
            size in (1, full) for size, full in zip(own[::-1], batch[::-1], strict=False)
        )
        if len(core) < len(axes) or core != sizes or not (broadcasts if shared else own == batch):
            expected = [*batch, *(self._sizes.get(axis, axis.upper()) for axis in axes)]
            raise ValueError(f"the array {name} must have shape [{', '.join(map(str, expected))}]; got {list(shape)}")
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def finish(self) -> None:
        """Refuses an array that nothing has taken: it may have been meant to matter."""
        for name in self._arrays:
            raise ValueError(f"the array {quoted(name)} does not belong in this kind of file")


def _check_sizes(members: list[zipfile.ZipInfo], path: Path) -> None:
    room = path.stat().st_size
    for member in members:
        if member.compress_type not in _MOST_EXPANSION:
            raise ValueError(f"{quoted(member.filename)} must be stored or deflated, as NumPy writes it")
        room -= member.compress_size
        if room < 0 or member.file_size > member.compress_size * _MOST_EXPANSION[member.compress_type]:
            raise ValueError(
                f"{quoted(member.filename)} claims {member.file_size:,} bytes, more than the file can hold"
            )
    # The arrays, and their copies on the device.
    memory.require(2 * sum(member.file_size for member in members), f"loading {path}", "open it where there is more")


def _read_header(zipped: zipfile.ZipFile) -> dict[str, Any]:
    header = None
    if "header.npy" in zipped.namelist() and (text := _read_array(zipped, "header.npy")).dtype.kind == "S":
        try:
            header = json.loads(text.tobytes())
        except ValueError as error:
            raise ValueError(f"the header is damaged: {error}") from None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(
            "bellman_jax.save did not write this file. Read other arrays with numpy.load, and pass them to MDP.dense"
        )
    if type(version := header.get("version")) is not int or version < 1:
        raise ValueError(f"the header's version must be a whole number from 1; got {quoted(version)}")
    if version > VERSION:
        raise ValueError(
            f"the file has format version {version}, and this release reads up to {VERSION}; upgrade bellman-jax"
        )
    return header


def _read_array(zipped: zipfile.ZipFile, name: str) -> np.ndarray:
    """NumPy allocates what an array's header claims before it reads, so that is checked first."""
    with zipped.open(name) as member:
        try:
            shape, _, dtype = _HEADER_READERS[np.lib.format.read_magic(member)](member)
        except (ValueError, KeyError, TypeError, SyntaxError):
            raise ValueError(f"{quoted(name)} is damaged, or is not a NumPy array") from None
        if dtype.kind not in "bifS":
            raise ValueError(f"{quoted(name)} holds {dtype}, not plain numbers. Pickled objects are never loaded")
        held = zipped.getinfo(name).file_size - member.tell()
        if math.prod(shape) * dtype.itemsize != held or not all(0 <= size < 2**31 for size in shape):
            raise ValueError(f"{quoted(name)} claims the shape {quoted(shape)}, and holds {held:,} bytes")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)
