"""Opens the filesystem of a URI, with pyarrow if it knows the scheme and with fsspec otherwise."""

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
    """Return whether `text` is a URI. Chained fsspec URIs such as dir::s3://bucket count too."""
    return bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", text))


def open_filesystem(uri: str) -> tuple[Any, str]:
    """Return the filesystem of `uri`, and the path within it."""
    if not uri.startswith("fsspec+"):
        with suppress(pa.ArrowInvalid):
            filesystem, path = pafs.FileSystem.from_uri(uri)
            if filesystem.type_name == "s3":
                _s3_filesystems[id(filesystem)] = filesystem
            return filesystem, path
    handler = _Fsspec(uri.removeprefix("fsspec+"))
    return pafs.PyFileSystem(handler), handler.path


@atexit.register  # Hooks run in reverse order, so this one runs before pyarrow's.
def _release_web_identity() -> None:
    """Make every live S3 filesystem anonymous, so that the process can exit.

    pyarrow's exit hook hangs while an S3 filesystem holds a web identity, such as an EKS role. Tracebacks and
    reference cycles can keep a filesystem alive, so it is reinitialized in place.
    """
    for filesystem in list(_s3_filesystems.values()):
        filesystem.__init__(anonymous=True, region=filesystem.region)


class _Fsspec(pafs.FSSpecHandler):  # type: ignore[misc]
    """An fsspec filesystem that is safe across threads and never caches listings.

    A cached listing would hide the files of a newer driver. fsspec's blocking clients aren't thread-safe, so
    each thread gets its own.
    """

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
        # Unlike mkdir, this accepts an existing folder on every client.
        self.fs.makedirs(path, exist_ok=True)

    def _connect(self, **options: Any) -> tuple[Any, str]:
        import fsspec

        return fsspec.core.url_to_fs(self._uri, skip_instance_cache=True, **options)
