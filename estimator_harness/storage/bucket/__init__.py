"""Run directories in S3 and Google Cloud Storage, through a working copy on the local disk."""
