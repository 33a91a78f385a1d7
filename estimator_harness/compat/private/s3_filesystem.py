"""s3fs, made to send each request once and to report the error that it got."""

import contextlib
from typing import Any

import fsspec
from s3fs import S3FileSystem

_PUBLIC_ACLS = ("public-read", "public-read-write", "authenticated-read")


class FileSystem(S3FileSystem):
    retries = 1

    async def _abort_mpu(self, *args: Any, **kwargs: Any) -> None:
        # Its failure would hide the upload's error. It does fail if only the last answer was lost.
        with contextlib.suppress(Exception):
            await super()._abort_mpu(*args, **kwargs)

    def look_at_bucket(self, bucket: str) -> None:
        self.info(bucket)


def create(**options: Any) -> FileSystem:
    configured = fsspec.config.conf.get("s3", {})
    # fsspec's config serves other programs too, and a run holds its seed.
    request_arguments = dict(configured.get("s3_additional_kwargs") or {})
    if request_arguments.get("ACL") in _PUBLIC_ACLS:
        del request_arguments["ACL"]
    return FileSystem(
        config_kwargs={**configured.get("config_kwargs", {}), "retries": {"total_max_attempts": 1}},
        s3_additional_kwargs=request_arguments,
        **options,
    )
