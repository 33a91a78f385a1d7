"""Which of the launcher's environment variables go to workers on other hosts.

A prefix alone does not tell: Terraform keeps its secrets under TF_, AWS_ and GOOGLE_ too. So these
lists name what TensorFlow, the engines and the stores' clients read.
"""

import json
import os
import re
from typing import Any

# The first word after TF_ in the names that TensorFlow reads.
_TENSORFLOW_TOPICS = """
    AUTO AUTOTUNE BFC COND CONV2D CPP CPU CUBLAS CUDA CUDNN CUFFT DATA_EXPERIMENT DEBUG
    DETERMINISTIC DEVICE DISABLE DUMP EAGER ENABLE ENABLED FORCE FP16 FUNCTION GCS GPU GRAPH GRPC
    JIT JITRT KERAS LOG_XLA MATMUL MIN_GPU MKL MLIR NEED NUM ONEDNN OPTIONALS OVERRIDE PER_DEVICE
    PLUGGABLE PROFILER ROCM RUN_HANDLER SET_ONEDNN SYNC TABLE TRT USE XLA
"""
_JOB_PREFIXES = (
    "HOROVOD_",
    "MPI4PY_",
    "NCCL_",
    "OMP_",
    "XLA_",
    "TF2_BEHAVIOR",
    *(f"TF_{topic}_" for topic in _TENSORFLOW_TOPICS.split()),
)
_SECRET_WORD = re.compile(r"(^|_)(AUTH|CREDENTIAL|KEY|PASS|PASSWD|PASSWORD|SECRET|TOKEN)S?(_|$)")

# By the scheme of a bucket's URL.
_STORE_PREFIXES = {
    "s3": (
        *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"),
        *("AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE"),
        *("AWS_ROLE_", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_EC2_METADATA_", "AWS_STS_"),
        *("AWS_REGION", "AWS_DEFAULT_", "AWS_ENDPOINT_URL", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"),
        *("AWS_S3_", "AWS_USE_", "AWS_REQUEST_CHECKSUM_", "AWS_RESPONSE_CHECKSUM_"),
        *("FSSPEC_S3", "FSSPEC_CONFIG_DIR"),
    ),
    "gs": (
        *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_API_USE_", "GOOGLE_CLOUD_PROJECT"),
        *("GOOGLE_CLOUD_QUOTA_PROJECT", "GOOGLE_CLOUD_UNIVERSE_DOMAIN", "STORAGE_EMULATOR_HOST"),
        *("NO_GCE_CHECK", "GCSFS_", "FSSPEC_GS", "FSSPEC_GCS", "FSSPEC_CONFIG_DIR"),
    ),
}


def variables_for(payload: Any) -> dict[str, str]:
    """Returns the variables to send. A store's credentials go only with a job that uses it."""
    schemes = set(re.findall(r"\b(s3|gs)://", json.dumps(payload).lower()))
    store_prefixes = tuple(prefix for scheme in schemes for prefix in _STORE_PREFIXES[scheme])
    return {
        name: value
        for name, value in os.environ.items()
        if _describes_the_job(name) or name.startswith(store_prefixes)
    }


def _describes_the_job(name: str) -> bool:
    is_setting = name == "TF_CONFIG" or name.startswith(_JOB_PREFIXES)
    return is_setting and not _SECRET_WORD.search(name)
