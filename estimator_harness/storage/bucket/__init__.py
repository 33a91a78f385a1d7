"""The store for a bucket, which each process reads and writes through a working copy."""
