"""Arrow extension types for columns whose values fit no native Arrow type. Each value is encoded separately."""

import io
import json
import pickle
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Self

import numpy as np
import pyarrow as pa

_ARRAY_HEADER = re.compile(rb"\[.*\n")
_SAFE_CLASSES = {
    "builtins": {"complex"},
    "datetime": {"date", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "uuid": {"UUID"},
    __name__: {"_array", "_datetime", "_scalar"},
}


class _EncodedScalar(pa.ExtensionScalar):  # type: ignore[misc]
    """One value of an `EncodedType`, which `as_py` decodes."""

    def as_py(self, **_: Any) -> Any:
        return None if self.value is None else self.type.decode(self.value.as_py())


class EncodedType(pa.ExtensionType):  # type: ignore[misc]
    """The base class of types that store encoded Python values. `to_pylist` returns the original values."""

    def array(self, values: Sequence[Any]) -> pa.Array:
        encoded = [None if value is None else self.encode(value) for value in values]
        return pa.ExtensionArray.from_storage(self, pa.array(encoded, self.storage_type))

    def encode(self, value: Any) -> Any:
        raise NotImplementedError

    def decode(self, encoded: Any) -> Any:
        raise NotImplementedError

    def __hash__(self) -> int:
        return hash(self.extension_name)

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> Self:
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _EncodedScalar


class JsonType(EncodedType):
    """A column type that stores any JSON value as its text."""

    def __init__(self) -> None:
        super().__init__(pa.large_string(), "raytrainer.json")

    def encode(self, value: Any) -> str:
        return json.dumps(value, separators=(",", ":"))

    def decode(self, encoded: str) -> Any:
        return json.loads(encoded)

    def values(self, column: pa.ExtensionArray) -> list[Any]:
        return [None if each is None else self.decode(each) for each in column.storage.to_pylist()]


class NestedType(EncodedType):
    """A column type that stores arrays of any dtype and shape, and lists and dicts that contain them."""

    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "raytrainer.nested")

    def encode(self, value: Any) -> bytes:
        # An array may be a large image, which pickling would copy several times.
        if isinstance(value, np.ndarray):
            header = json.dumps([value.dtype.str, value.shape]).encode()
            return b"".join([header, b"\n", value.ravel().view(np.uint8).data])
        _Pickler(encoded := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        return encoded.getvalue()

    def decode(self, encoded: bytes | memoryview) -> Any:
        """Decodes one value. A top-level array is returned as a view of the encoded bytes."""
        if header := _ARRAY_HEADER.match(encoded):
            dtype, shape = json.loads(header[0])
            return np.frombuffer(encoded, dtype, offset=header.end()).reshape(shape)
        return _Unpickler(io.BytesIO(encoded)).load()

    def values(self, column: pa.ExtensionArray) -> list[Any]:
        buffers = (each.as_buffer() for each in column.storage)
        return [None if each is None else self.decode(memoryview(each).toreadonly()) for each in buffers]


class _Pickler(pickle.Pickler):
    """A pickler that writes only what `_Unpickler` is allowed to load."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return _array, (value.dtype.str, value.shape, value.tobytes())
        if isinstance(value, np.generic):
            return _scalar, (value.dtype.str, value.tobytes())
        # pandas' timestamps and named time zones have their own classes, which aren't allowed.
        if isinstance(value, datetime):
            return _datetime, (value.isoformat(),)
        if isinstance(value, timedelta):
            return timedelta, (value.days, value.seconds, value.microseconds)
        named = value if hasattr(value, "__qualname__") else type(value)
        if not _is_safe(named.__module__, named.__qualname__):
            raise TypeError(f"it holds a {named.__qualname__}")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """An unpickler that loads only a few safe classes, since an untrusted file could claim this column type."""

    def find_class(self, module: str, name: str) -> Any:
        if not _is_safe(module, name):
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in data")
        return super().find_class(module, name)


def _is_safe(module: str, name: str) -> bool:
    return name in _SAFE_CLASSES.get(module, ())


def _array(dtype: str, shape: tuple[int, ...], content: bytes) -> np.ndarray:
    # The array is copied because `collate` may write to it.
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _datetime(text: str) -> datetime | None:
    return None if text == "NaT" else datetime.fromisoformat(text)


def _scalar(dtype: str, content: bytes) -> Any:
    return np.frombuffer(content, dtype)[0]


JSON, NESTED = JsonType(), NestedType()
pa.register_extension_type(JSON)
pa.register_extension_type(NESTED)
