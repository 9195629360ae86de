"""What the server and its client agree on, and how the client carries Python's values in plain JSON."""

import json
import math
from typing import Any

import numpy as np

ADDRESS_FILE = "server.json"
AUTOMATIC_TABLE = "auto-"  # begins the names that the client gives, which the server may forget
MAX_TELL_BYTES = 2**20
MAX_TABLE_BYTES = 2**25
# Marks an object that stands for something JSON lacks. The server passes it on like any other.
_TAG = "__funnel_bo__"


def byte_limit(path: str) -> int:
    return MAX_TABLE_BYTES if path in ("/ask", "/predict") or path.startswith("/tables/") else MAX_TELL_BYTES


def pack(value: Any) -> Any:
    """From the values that `storage.plain_copy` allows."""
    if isinstance(value, list):
        return [pack(item) for item in value]
    if isinstance(value, tuple):
        return {_TAG: "tuple", "value": pack(list(value))}
    if isinstance(value, np.ndarray):
        return {_TAG: "array", "value": pack(value.ravel().tolist()), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, dict):
        if _TAG not in value and all(isinstance(key, str) for key in value):
            return {key: pack(item) for key, item in value.items()}
        return {_TAG: "dict", "value": [[pack(key), pack(item)] for key, item in value.items()]}
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {_TAG: type(value).__name__, "value": repr(value)}
    return value


def unpack(value: Any) -> Any:
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: unpack(item) for key, item in value.items()}
    inner = unpack(value["value"])
    if value[_TAG] == "array":
        return np.array(inner, value["dtype"]).reshape(value["shape"])
    return {"tuple": tuple, "dict": dict, "float": float, "complex": complex}[value[_TAG]](inner)


def pack_source(source: Any) -> int | str:
    """On the wire a source is a whole number or a text."""
    is_plain = type(source) is int or (isinstance(source, str) and not source.startswith(_TAG))
    return source if is_plain else _TAG + json.dumps(pack(source))


def unpack_source(source: int | str) -> Any:
    if isinstance(source, str) and source.startswith(_TAG):
        return unpack(json.loads(source.removeprefix(_TAG)))
    return source
