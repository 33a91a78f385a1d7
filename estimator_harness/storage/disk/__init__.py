"""The store for a folder on a disk, which all workers must see."""
