"""From a URI to a filesystem: pyarrow's own where it has one, and else fsspec's."""

import atexit
import re
import threading
import weakref
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyarrow import fs as pafs

_s3_filesystems = weakref.WeakValueDictionary[int, Any]()


def is_uri(text: str) -> bool:
    """Also fsspec's chains, such as dir::s3://bucket."""
    return bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", text))


def open_filesystem(uri: str) -> tuple[Any, str]:
    """The filesystem, and the path on it."""
    if not uri.startswith("fsspec+"):
        with suppress(pa.ArrowInvalid):
            filesystem, path = pafs.FileSystem.from_uri(uri)
            if filesystem.type_name == "s3":
                _s3_filesystems[id(filesystem)] = filesystem
            return filesystem, path
    handler = _Fsspec(uri.removeprefix("fsspec+"))
    return pafs.PyFileSystem(handler), handler.path


@atexit.register  # after pyarrow's own hook was registered, so it runs before that
def _release_web_identity() -> None:
    """pyarrow's exit hook waits for ever while any S3 filesystem still holds a web identity, such as an EKS role.

    Tracebacks and cycles keep filesystems alive, so each becomes an anonymous one in place.
    """
    for filesystem in list(_s3_filesystems.values()):
        filesystem.__init__(anonymous=True, region=filesystem.region)


class _Fsspec(pafs.FSSpecHandler):  # type: ignore[misc]
    """fsspec caches listings, which would hide a newer driver, and its blocking clients serve one thread."""

    def __init__(self, uri: str) -> None:
        self._uri, self._per_thread = uri, threading.local()
        self._per_thread.fs, self.path = self._connect()
        self._shared = self._connect(use_listings_cache=False)[0] if self._per_thread.fs.async_impl else None

    def __reduce__(self) -> tuple[type["_Fsspec"], tuple[str]]:
        return _Fsspec, (self._uri,)

    @property
    def fs(self) -> Any:
        if self._shared is not None:
            return self._shared
        if not hasattr(self._per_thread, "fs"):
            self._per_thread.fs = self._connect()[0]
        self._per_thread.fs.invalidate_cache()
        return self._per_thread.fs

    def create_dir(self, path: str, recursive: bool) -> None:
        self.fs.makedirs(path, exist_ok=True)  # each client's mkdir has its own error for one that exists

    def _connect(self, **options: Any) -> tuple[Any, str]:
        import fsspec

        return fsspec.core.url_to_fs(self._uri, skip_instance_cache=True, **options)
