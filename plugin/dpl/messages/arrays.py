"""Takes apart and rebuilds the values in a message that are torch's or NumPy's."""

import io
import pickle
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch

CPU = torch.device("cpu")


def take_apart(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind is torch.Size:
        return "size", tuple(value)
    if kind in (torch.dtype, torch.device):
        return kind.__name__, str(value)
    if isinstance(value, np.number | np.bool_ | np.ndarray) and value.dtype.kind in "biufc":
        return "numpy", value.dtype.str, value.shape, value.tobytes(), kind is not np.ndarray
    for plain in (str, int, float):  # a subclass, such as torch's version
        if isinstance(value, plain):
            return "same", plain.__getnewargs__(value)[0]  # type: ignore[arg-type]
    return "torch", _saved_by_torch(value)


def rebuild(gpu: torch.device | str, kind: str, *parts: Any) -> Any:
    return load_tensors(io.BytesIO(*parts), gpu) if kind == "torch" else _BUILDERS[kind](*parts)


def load_tensors(file: IO[bytes], gpu: torch.device | str, weights_only: bool = True) -> Any:
    """Does as `torch.load`, but what was saved from any GPU comes to the device `gpu`."""

    class Places(dict[str, str]):  # torch takes no function for a tensor that wraps others
        def get(self, place: Any, _: Any = None) -> str:
            return str(place if str(place) in ("cpu", "meta") else gpu)

    return torch.load(file, Places(), weights_only=weights_only)


def _saved_by_torch(value: Any) -> bytes:
    """Tensors, and whatever else the script has let `torch.load(weights_only=True)` read."""
    try:
        torch.save(value, file := io.BytesIO())
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            load_tensors(io.BytesIO(file.getvalue()), CPU)
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError):
        raise TypeError(
            f"dpl sends only data between the ranks here, and a {type(value).__qualname__} is "
            "none. Use tensors, numbers, strings and containers of them, or allow that class on "
            "all ranks with torch.serialization.add_safe_globals"
        ) from None
    return file.getvalue()


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch)[name.removeprefix("torch.")], torch.dtype):
        raise TypeError(f"{name} is no dtype")
    return dtype


def _numpy(dtype: str, shape: tuple[int, ...], data: bytes, is_number: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()  # NumPy refuses a dtype of objects
    return array[()] if is_number else array


_BUILDERS: dict[str, Callable[..., Any]] = {
    "size": torch.Size,
    "dtype": _dtype,
    "device": torch.device,
    "numpy": _numpy,
    "same": lambda value: value,
}
