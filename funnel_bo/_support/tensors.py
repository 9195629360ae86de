"""Where users' tensors, arrays and lists become float64 tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

Device = torch.device | str
CPU = torch.device("cpu")


def as_array(name: str, value: Any) -> np.ndarray:
    """A float64 array on the host, which may share memory with ``value``."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().double()
    elif isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        value = [as_array(name, item) for item in value]
    try:
        return np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, in rows of one width ({error})") from error


def as_float64(name: str, value: Any) -> Tensor:
    """A tensor keeps its device and its graph; anything else lands on the CPU."""
    if isinstance(value, Tensor):
        return value if value.dtype is torch.float64 else value.double()
    if isinstance(value, (list, tuple)) and value and all(isinstance(item, Tensor) for item in value):
        if any(item.shape != value[0].shape for item in value):
            raise ValueError(f"{name} must be in rows of one width")
        return torch.stack(list(value)).double()
    # from_numpy takes neither read-only nor reversed arrays.
    return torch.from_numpy(np.require(as_array(name, value), requirements=["C", "W"]))


def mask_of(frozen: Any, n: int) -> np.ndarray:
    """``(n,)`` booleans from as many booleans, or from indices."""
    given = np.asarray(frozen.cpu() if isinstance(frozen, Tensor) else frozen)
    is_mask = given.dtype == bool and given.shape == (n,)
    if not (is_mask or given.size == 0 or (given.dtype.kind in "iu" and -n <= given.min() <= given.max() < n)):
        raise ValueError(f"frozen must be {n} booleans or indices below {n}, got {given.tolist()}")
    mask = np.zeros(n, bool)
    mask[given if given.size else []] = True
    return mask


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor`` on ``device``. Copies to an accelerator are queued; copies to the host must finish."""
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device.type != "cpu")


def resolve_device(device: Device | None) -> torch.device:
    """The CPU for ``None``; otherwise the device with its index, checked to be usable."""
    try:
        return torch.empty(0, device=CPU if device is None else device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device!r} is not available: {str(error).splitlines()[0]}") from error


def standard_normal(rng: np.random.Generator, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Drawn on the host, so that one seed gives the same numbers on every device."""
    return moved(torch.from_numpy(rng.standard_normal(shape)), device)


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    """Rows ``(k,)`` of an ``(m, d)`` table, or each model's own ``(n_models, k)`` of ``(n_models, m, d)``."""
    if index.ndim == 1:
        return table.index_select(0, index)
    return table[torch.arange(len(index), device=index.device).unsqueeze(-1), index]


def take_columns(table: Tensor, index: Tensor) -> Tensor:
    """The same along the last axis, of a table or of a vector for each model."""
    if index.ndim == 1:
        return table.index_select(-1, index)
    return table.gather(-1, index if table.ndim == 2 else index.unsqueeze(1).expand(-1, table.shape[1], -1))


def member_groups(n_models: int, entries_each: int, device: torch.device) -> list[slice]:
    """Slices of a batch whose temporaries fit a CPU's cache, or fill a GPU without exhausting it."""
    size = max((2**21 if device.type == "cpu" else 2**27) // max(entries_each, 1), 1)
    return [slice(start, start + size) for start in range(0, n_models, size)]


@contextmanager
def bookkeeping() -> Iterator[None]:
    """Tensors made here carry no graph, yet can enter one later even if the caller is in inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """The GP's matrices are small: more threads only spin. The potential's own calls keep theirs."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
