"""A run's seed: a small number that the user has chosen, or a wide secret that was drawn."""

import hashlib
import secrets

MAX_SEED = 2**32 - 1
MAX_DRAWN_SEED = 2**128 - 1
# Stands for a drawn seed that this user may not read. It is never drawn, and never recorded.
UNKNOWN = MAX_DRAWN_SEED


def draw() -> int:
    return MAX_SEED + 1 + secrets.randbelow(UNKNOWN - MAX_SEED - 1)


def is_drawn(seed: int) -> bool:
    return seed > MAX_SEED


def derive(seed: int, *purpose: object, bits: int = 128) -> int:
    """A number for one purpose, from which neither the seed nor any other such number follows."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest, "little") % 2**bits


def narrow(seed: int, purpose: str) -> int:
    """A seed for code that takes 32 bits at most. A chosen seed is passed on as it is."""
    return derive(seed, purpose, bits=32) if is_drawn(seed) else seed


def shown(seed: int) -> int | str:
    """Returns what a message may show: a chosen seed, or the checksum of a drawn one."""
    return f"drawn, with checksum {narrow(seed, 'checksum'):08x}" if is_drawn(seed) else seed
