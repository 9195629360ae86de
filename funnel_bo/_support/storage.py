"""Stored files: versioned, written atomically, checksummed, and loaded without executing code.

A file is a zip of ``header.json`` and ``arrays.bin``. The header holds the kind, the format version and a
tree of values, in which each array is a reference into the second member.
"""

import io
import json
import math
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

PathLike = str | os.PathLike[str]
Tree = dict[str, Any]
_DAMAGE = (zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError)


@dataclass(frozen=True)
class Format:
    """One kind of stored thing. ``migrations[k]`` turns a tree of version k + 1 into one of the next version."""

    kind: str
    migrations: tuple[Callable[[Tree], Tree], ...] = ()

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def check(self, version: int, source: object) -> None:
        if version > self.version:
            raise ValueError(f"{source} has format version {version}; upgrade funnel-bo to read it")

    def upgraded(self, tree: Tree, version: int, source: object) -> Tree:
        self.check(version, source)
        for migrate in self.migrations[version - 1 :]:
            tree = migrate(tree)
        return tree


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of ``path`` only once it is whole and on disk."""
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: the folder {target.parent} does not exist")
    scratch = target.with_name(f".partial-{uuid.uuid4().hex[:8]}-{target.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def save_figure(figure: Any, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:] or "png", dpi=110)


def plain_copy(name: str, value: Any) -> Any:
    """A private copy of JSON values, tuples and arrays (tensors become arrays); anything else is refused."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, dict):
        return {plain_copy(name, key): plain_copy(name, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [plain_copy(name, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcU":
        return value.copy()
    raise TypeError(f"{name} may hold only JSON values and numeric arrays, got {type(value).__name__}")


def _encode(value: Any, blob: bytearray) -> Any:
    if isinstance(value, dict):
        return {"dict": [[_encode(key, blob), _encode(item, blob)] for key, item in value.items()]}
    if isinstance(value, (list, tuple)):
        items = [_encode(item, blob) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.ndarray):
        reference = {"array": [value.dtype.str, value.shape, len(blob)]}
        blob += value.tobytes()
        return reference
    return value.item() if isinstance(value, np.generic) else value


def _decode(node: Any, blob: bytes) -> Any:
    if isinstance(node, list):
        return [_decode(item, blob) for item in node]
    if not isinstance(node, dict):
        return node
    if "dict" in node:
        return {_decode(key, blob): _decode(item, blob) for key, item in node["dict"]}
    if "tuple" in node:
        return tuple(_decode(node["tuple"], blob))
    dtype, shape, offset = node["array"]
    return np.frombuffer(blob, dtype, math.prod(shape), offset).reshape(shape).copy()


def save(path: PathLike, form: Format, tree: Tree) -> None:
    blob = bytearray()
    header = {"kind": form.kind, "format_version": form.version, "tree": _encode(tree, blob)}
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as file:
        file.writestr("header.json", json.dumps(header))
        file.writestr("arrays.bin", blob)


def kind_of(path: PathLike) -> str | None:
    """What a file says that it holds; None if it is damaged, which `load` then explains."""
    try:
        with zipfile.ZipFile(path) as file:
            return json.loads(file.read("header.json"))["kind"]
    except _DAMAGE:
        return None


def load(path: PathLike, form: Format) -> Tree:
    """The tree in a file, migrated to the present version."""
    contents = io.BytesIO(Path(path).read_bytes())
    try:
        with zipfile.ZipFile(contents) as file:
            header = json.loads(file.read("header.json"))
            blob = file.read("arrays.bin")
        found = header["kind"]
        version = header["format_version"]
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged or is not a saved {form.kind} ({error})") from error
    if found != form.kind:
        raise ValueError(f"{path} holds a {found}, not a {form.kind}")
    form.check(version, path)
    return form.upgraded(_decode(header["tree"], blob), version, path)
