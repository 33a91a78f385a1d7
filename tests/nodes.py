"""Hosts on one machine: network namespaces with virtual cables to one switch. Needs root.

Each has its own name, /run, /dev/shm and TMPDIR, and can reach nothing but the others.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
from support import run_process, wait_until

ADDRESSES = {f"node{number}": f"10.77.0.{number}" for number in range(1, 9)}


class Node:
    def __init__(self, name, folder, stack):
        self.name, self.folder, self._stack = name, folder, stack
        self.variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            "HOME": os.environ["HOME"],
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "TMPDIR": "/run/tmp",
        }
        holder = subprocess.Popen(["unshare", "--net", "--uts", "--mount", "sleep", "infinity"])
        self.pid = holder.pid
        stack.callback(_end, holder)
        wait_until(lambda: psutil.Process(self.pid).name() == "sleep", holder)
        self.sh(
            f"hostname {name}; mount --bind {folder}/hosts /etc/hosts; ip link set lo up; "
            "mount -t tmpfs own /run; mount -t tmpfs own /dev/shm; mkdir /run/tmp /run/sshd"
        )

    def command(self, *arguments):
        enter = [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--uts",
            "--mount",
            f"--wd={self.folder}",
        ]
        return [*enter, *map(str, arguments)]

    def run(self, *arguments, **variables):
        return run_process(*self.command(*arguments), env=self.variables | variables, timeout=600)

    def sh(self, script):
        done = self.run("sh", "-ec", script)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *arguments, **variables):
        """Its output goes to a file that is named after the program."""
        with (self.folder / f"{self.name}-{Path(arguments[0]).name}.log").open("a") as log:
            process = subprocess.Popen(
                self.command(*arguments),
                env=self.variables | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._stack.callback(_end, process)
        return process

    def bytes_sent(self):
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == "cable:")

    def processes(self, part):
        """Those of this node whose command line has that part."""
        own, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_here = os.readlink(f"/proc/{process.pid}/ns/net") == own
                found += [process] if is_here and part in " ".join(process.cmdline()) else []
        return found


def _end(process):
    with contextlib.suppress(psutil.Error):
        for each in psutil.Process(process.pid).children(recursive=True):
            each.kill()
    process.kill()
    process.wait()


@contextlib.contextmanager
def connected(folder, count):
    names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    with contextlib.ExitStack() as stack:
        switch, *nodes = [Node(name, folder, stack) for name in ["switch", *ADDRESSES][: count + 1]]
        switch.sh("ip link add switch up type bridge")
        for node in nodes:
            switch.sh(
                f"ip link add {node.name} type veth peer name cable netns {node.pid}; "
                f"ip link set {node.name} master switch up"
            )
            node.sh(f"ip address add {ADDRESSES[node.name]}/24 dev cable; ip link set cable up")
        yield nodes


def start_sshd(nodes):
    folder = nodes[0].folder
    nodes[0].sh("for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key-key; done")
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host-key\nAuthorizedKeysFile {folder}/user-key.pub\nStrictModes no\n"
        "SetEnv TMPDIR=/run/tmp\n"
    )
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user-key\nUserKnownHostsFile {folder}/known\nLogLevel ERROR\n"
    )
    for node in nodes:
        node.sh("mount --bind ssh_config /etc/ssh/ssh_config")
        node.start("/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config")
    for node in nodes:
        wait_until(lambda node=node: not nodes[0].run("ssh-keyscan", node.name).returncode)
    (folder / "known").write_text(f"node* {(folder / 'host-key.pub').read_text()}")


SLURM = """
ClusterName=test
SlurmctldHost=node1
AuthInfo=socket=/run/munge.socket,cred_expire=10
SlurmdSpoolDir=/run/slurmd
StateSaveLocation=/run/slurmctld
TmpFS=/run/tmp
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName=node[1-2] CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(nodes):
    folder = nodes[0].folder
    (folder / "slurm.conf").write_text(SLURM)
    (folder / "munge.key").write_bytes(os.urandom(64))
    for node in nodes:
        node.variables["SLURM_CONF"] = str(folder / "slurm.conf")
        node.sh("mkdir /run/slurmd /run/slurmctld")
        node.start(
            *("munged", "--foreground", "--force", f"--key-file={folder}/munge.key"),
            *(f"--{name}=/run/munge.{name}" for name in ("socket", "pid-file", "seed-file")),
        )
        wait_until(lambda node=node: not node.run("test", "-S", "/run/munge.socket").returncode)
    nodes[0].start("slurmctld", "-D")
    for node in nodes:
        node.start("slurmd", "-D")
    wait_until(lambda: nodes[0].run("sinfo", "-h", "-o", "%t %D").stdout == "idle 2\n", seconds=60)
