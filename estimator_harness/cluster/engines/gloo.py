"""The server through which Horovod's workers find each other, and the variables that name it."""

import atexit
import contextlib
import dataclasses
import hmac
import math
import os
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from estimator_harness.cluster import environment, rendezvous, signing
from estimator_harness.cluster.jobs import Job
from estimator_harness.cluster.launch import placement
from estimator_harness.cluster.launch.placement import Place
from estimator_harness.compat.patches import patching

_ADDRESS = "HOROVOD_GLOO_RENDEZVOUS_ADDR"
_TIMEOUT = "HOROVOD_GLOO_TIMEOUT_SECONDS"
_RECONNECT_SECS = 60

# Horovod stays started for the life of the process, and reconnects through the same server.
_joined_job_variables: dict[str, str] = {}
_server = contextlib.ExitStack()
# Later in the shutdown the server's thread would be gone, and closing it would wait for ever.
atexit.register(_server.close)


@contextlib.contextmanager
def serving(
    places: Sequence[Place], address: str, timeout_secs: float
) -> Iterator[list[dict[str, str]]]:
    """Yields each worker's environment variables."""
    from horovod.runner.http import http_server

    token = signing.new_name()
    handler = _guarded(http_server.RendezvousHandler, token)
    with http_server.RendezvousHTTPServer((address, 0), handler, 0) as server:
        port = server.server_address[1]
        server.daemon_threads = True
        # A worker may die in mid-request.
        patching.override(server, handle_error=lambda *_: None)
        server.init(places)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        shared = {
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
            # Horovod sends no credentials, but it asks for `http://ADDRESS:PORT/SCOPE/KEY`.
            _ADDRESS: f"{address}:{port}/{token}",
            "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port),
            _TIMEOUT: str(min(math.ceil(timeout_secs), 2**20)),
        }
        try:
            yield [shared | _own_variables(place) for place in places]
        finally:
            server.shutdown()


def _guarded(handler: Any, token: str) -> type:
    """Makes Horovod's handler require `token`. Otherwise anyone could give a rank's address."""

    class Guarded(handler):
        path: str

        def parse_request(self) -> bool:
            if not super().parse_request():
                return False
            first, _, rest = self.path.removeprefix("/").partition("/")
            if not hmac.compare_digest(first.partition(":")[0].encode(), token.encode()):
                self.send_error(403)
                return False
            self.path = f"/{rest}"
            return True

    return Guarded


def _own_variables(place: Place) -> dict[str, str]:
    fields = dataclasses.asdict(place)
    return {f"HOROVOD_{name.upper()}": str(value) for name, value in fields.items()}


def interface_variable(variables: Mapping[str, str]) -> dict[str, str]:
    """Makes Gloo listen on the interface that leads to the server, unless the user chose one."""
    name = "HOROVOD_GLOO_IFACE"
    host = variables[_ADDRESS].partition(":")[0]
    return {name: os.environ.get(name) or placement.interface_towards(host)}


def for_reconnecting(variables: dict[str, str]) -> dict[str, str]:
    """Shortens the timeout, since in a joined job nothing else ends the wait for a dead worker."""
    if _TIMEOUT not in variables:
        return variables
    return {**variables, _TIMEOUT: str(min(int(variables[_TIMEOUT]), _RECONNECT_SECS))}


def variables_for(job: Job, store: signing.SecretStore, timeout_secs: float) -> dict[str, str]:
    """Returns Horovod's variables for a task whose launcher set none. Rank 0 runs the server."""

    def reply(reports: list[Any], address: str) -> Any:
        places = placement.places([host for host, _ in reports])
        variables = _server.enter_context(serving(places, address, timeout_secs))
        return {"reports": reports, "variables": variables}

    if not _joined_job_variables:
        own_host = socket.gethostname()
        report = [own_host, environment.own_cores()]
        answer = rendezvous.join(job, store, report, reply, timeout_secs)
        local_cores = (cores for host, cores in answer["reports"] if host == own_host)
        environment.share_cores(environment.ranks_sharing_cores(local_cores))
        _joined_job_variables.update(answer["variables"][job.rank])
        _joined_job_variables.update(interface_variable(_joined_job_variables))
    return _joined_job_variables
