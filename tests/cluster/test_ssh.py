"""What ssh is told, and which variables go to other hosts. A script stands in for ssh."""

import os

import pytest

import estimator_harness as eh
from estimator_harness.cluster.launch import (
    forwarding,
    launcher,
    mpirun,
    placement,
    remote,
    restarts,
)
from estimator_harness.config.schema import Config
from estimator_harness.signals import StopSignal

pytestmark = pytest.mark.any_stack

TERRAFORM = """TF_VAR_password TF_VAR_region TF_TOKEN_app_terraform_io TF_CLI_ARGS TF_HTTP_PASSWORD
    TF_ENCRYPTION TF_CLOUD_ORGANIZATION TF_WORKSPACE TF_LOG TF_DATA_DIR GOOGLE_CREDENTIALS"""
OTHER_SECRETS = """TF_API_TOKEN TF_GPU_API_KEY NCCL_PLUGIN_SECRET HOROVOD_SECRET_KEY GOOGLE_API_KEY
    AWS_BEARER_TOKEN_BEDROCK FSSPEC_SFTP_PASSWORD"""
SETTINGS = """TF_CONFIG TF_CPP_MIN_LOG_LEVEL TF_ENABLE_ONEDNN_OPTS TF_USE_LEGACY_KERAS TF_XLA_FLAGS
    TF_NUM_INTRAOP_THREADS TF_DETERMINISTIC_OPS NCCL_IB_PKEY HOROVOD_GLOO_IFACE OMP_NUM_THREADS"""
S3 = "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_ENDPOINT_URL FSSPEC_S3_ANON"
GCS = "GOOGLE_APPLICATION_CREDENTIALS STORAGE_EMULATOR_HOST"


@pytest.fixture
def variables(monkeypatch):
    names = " ".join([TERRAFORM, OTHER_SECRETS, SETTINGS, S3, GCS]).split()
    values = {**dict.fromkeys(names, "x"), "PATH": os.environ["PATH"]}
    monkeypatch.setattr(os, "environ", values)
    return values


@pytest.mark.parametrize(("run_dir", "more"), [("run", ""), ("S3://b/r", S3), ("gs://b/r", GCS)])
def test_only_the_jobs_own_variables_go_to_other_hosts(run_dir, more, variables):
    assert forwarding.variables_for({"run_dir": run_dir}).keys() == {*f"{SETTINGS} {more}".split()}


def test_hydra_gets_no_secret_to_send(variables):
    assert mpirun._environment({"node2"}, is_hydra=True) == {
        "PATH": variables["PATH"],
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXTRA_ARGS": "-o BatchMode=yes",
        "I_MPI_HYDRA_BOOTSTRAP": "ssh",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": "-o BatchMode=yes",
        "I_MPI_PIN": "0",
    }


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, "-o BatchMode=yes"),
        ({"OMPI_MCA_plm_rsh_args": "-p 2222"}, "-o BatchMode=yes -p 2222"),
        ({"OMPI_MCA_plm_rsh_agent": "/etc/mpi/kubexec.sh"}, None),
    ],
)
def test_open_mpis_ssh_asks_nothing_and_keeps_the_users_options(own, expected, variables):
    variables.update(own)
    given = mpirun._environment({"node2"}, is_hydra=False)
    assert given.get("OMPI_MCA_plm_rsh_args") == given.get("PRTE_MCA_plm_ssh_args") == expected


def test_the_users_ssh_config_decides_all_but_prompts():
    assert remote.command_on("node2", ["true"])[:-1] == ["ssh", "-o", "BatchMode=yes", "node2"]


@pytest.mark.parametrize(
    ("output", "error", "message"),
    [
        ("Host key verification failed.", eh.UsageError, "key of node2. Run `ssh node2` once"),
        (
            "WARNING: REMOTE HOST IDENTIFICATION HAS CHANGED!\nHost key verification failed.",
            eh.UsageError,
            "ssh-keygen -R node2",
        ),
        ("me@node2: Permission denied (publickey).", eh.UsageError, "ssh-copy-id node2"),
        ("ssh: connect to host node2 port 22: No route to host", eh.RunError, "No route to host"),
    ],
)
def test_a_failed_login_is_one_error_and_no_restart(output, error, message, tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text(f"#!/bin/sh\necho '{output}' >&2\nexit 255\n")
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(placement, "remote_hosts", lambda config: {"node2"})
    monkeypatch.delattr(launcher, "started")
    config = Config().replace(workers=2, hosts="localhost:1,node2:1")
    with pytest.raises(error, match=message):
        restarts.run_job("module", {}, config, "mpi", StopSignal(), logs="logs")
