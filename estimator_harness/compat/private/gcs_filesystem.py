"""gcsfs, made to send each request once and to report the error that it got."""

import contextlib
import inspect
from typing import Any

import aiohttp
import fsspec

# Not `gcsfs.GCSFileSystem`, which may be an experimental class that also makes gRPC calls.
from gcsfs.core import GCSFileSystem

# Older releases wait for ever for a store that has gone silent.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=5, sock_read=60)


class FileSystem(GCSFileSystem):
    # gcsfs binds its six attempts to these methods when it is imported, and ignores `retries`.
    _request_once = inspect.unwrap(GCSFileSystem._request)
    _get_file_request = inspect.unwrap(GCSFileSystem._get_file_request)
    # 2024.12.0 reads this by mistake to cancel an upload, and so hides why the upload has failed.
    location = ""

    async def _request(self, method: str, path: str, *args: Any, **kwargs: Any) -> Any:
        is_cancellation = method == "DELETE" and not args  # An object's name would be in `args`.
        if not is_cancellation:
            return await self._request_once(method, path, *args, **kwargs)
        # Its failure would hide the upload's error. The store drops an unfinished upload in time.
        if path:
            with contextlib.suppress(Exception):
                await self._request_once(method, path, **kwargs)
        return None, {}, None, b""

    def look_at_bucket(self, bucket: str) -> None:
        """`info` takes an empty bucket for a missing one, if the account has only object rights."""
        self.call("GET", "b/{}/o", bucket, maxResults=1)


def create(**options: Any) -> FileSystem:
    configured = {**fsspec.config.conf.get("gs", {}), **fsspec.config.conf.get("gcs", {})}
    return FileSystem(requests_timeout=configured.get("requests_timeout", _TIMEOUT), **options)
