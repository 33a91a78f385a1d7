"""Which worker runs on which host."""

import collections
import dataclasses
import socket
from collections.abc import Sequence

import psutil

from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError

LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Place:
    """A worker's place, as in Horovod's SlotInfo. `cross_*` count the workers of one local rank."""

    hostname: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int


def places(hostnames: Sequence[str]) -> list[Place]:
    """Returns each rank's place, given each rank's host."""
    local_sizes = collections.Counter(hostnames)
    on_host: collections.Counter[str] = collections.Counter()
    of_local_rank: collections.Counter[int] = collections.Counter()
    found = []
    for rank, name in enumerate(hostnames):
        local_rank = on_host[name]
        place = Place(
            hostname=name,
            rank=rank,
            size=len(hostnames),
            local_rank=local_rank,
            local_size=local_sizes[name],
            cross_rank=of_local_rank[local_rank],
            cross_size=sum(size > local_rank for size in local_sizes.values()),
        )
        found.append(place)
        on_host[name] += 1
        of_local_rank[local_rank] += 1
    return found


def configured_places(config: Config) -> list[Place]:
    hosts = config.hosts or f"localhost:{config.workers}"
    entries = [entry.split(":") for entry in hosts.split(",")]
    hostnames = [name for name, slots in entries for _ in range(int(slots))]
    return places(hostnames[: config.workers])


def remote_hosts(config: Config) -> set[str]:
    own = {nic.address for interface in psutil.net_if_addrs().values() for nic in interface}
    remote = set()
    for name in (entry.partition(":")[0] for entry in (config.hosts or "").split(",") if entry):
        try:
            address = socket.gethostbyname(name)
        except OSError:
            raise UsageError(
                f"Config key 'hosts' names '{name}', which has no address. Check its spelling."
            ) from None
        if address not in own and not is_loopback(address):
            remote.add(name)
    return remote


def remote_hosts_in_use(config: Config) -> set[str]:
    return remote_hosts(config) & {place.hostname for place in configured_places(config)}


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # Sends nothing; it only has the kernel choose a route.
        return probe.getsockname()[0]


def interface_towards(host: str) -> str:
    own = address_towards(host)
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, nics in interfaces if any(own == nic.address for nic in nics))
