"""The flags by which a command finds its workers, or starts them."""

import os
from typing import Any

import grpc
from absl import flags

import tffrun
from tffrun import errors
from tffrun.driver import settings
from tffrun.launch import discovery
from tffrun.transport import credentials


def define_access(values: flags.FlagValues) -> None:
    """Defines the flags that reach workers which are running already."""
    for name, text in {
        "workers": "Addresses of running workers, such as gpu1:8000,gpu2:8000. By "
        "default those in TFFRUN_WORKERS, or else TF_CONFIG.",
        "token_file": "A file with the workers' token. By default, TFFRUN_TOKEN.",
        "tls_ca": "Use TLS, and trust the certificates in this PEM file.",
        "tls_cert": "This driver's certificate, for workers that ask for one.",
        "tls_key": "The key of --tls_cert.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values=values)


def define(values: flags.FlagValues) -> None:
    """Defines the flags of `open_cluster`."""
    define_access(values)
    flags.DEFINE_integer(
        "local_workers",
        None,
        "Start this many workers on this machine. One, if no workers are named.",
        lower_bound=1,
        flag_values=values,
    )
    flags.DEFINE_string(
        "device",
        "auto",
        "The device of local workers: auto, cpu, gpu, gpu:N or xla_cpu.",
        flag_values=values,
    )
    flags.DEFINE_float(
        "timeout",
        60,
        "Seconds to wait for workers to come up, or to come back.",
        lower_bound=0,
        flag_values=values,
    )
    flags.DEFINE_enum(
        "engine",
        "auto",
        settings.ENGINES,
        "What runs the clients. auto compiles where it can and where that pays.",
        flag_values=values,
    )
    flags.DEFINE_bool(
        "xla", False, "Compile even where that is unlikely to pay.", flag_values=values
    )
    flags.DEFINE_bool(
        "rewrites",
        True,
        "Speed graphs up. --norewrites runs them as TFF traced them.",
        flag_values=values,
    )


def access(
    values: flags.FlagValues,
) -> tuple[str | None, grpc.ChannelCredentials | None]:
    """Returns the token and the TLS credentials."""
    token = values.token_file and credentials.find_token(file=values.token_file)
    return token, credentials.for_driver(values.tls_ca, values.tls_cert, values.tls_key)


def starts_workers(values: flags.FlagValues) -> bool:
    """Whether local workers are asked for, or no others are named anywhere."""
    variables = map(os.environ.get, (discovery.WORKERS_VARIABLE, "TF_CONFIG"))
    return bool(values.local_workers) or (values.workers is None and not any(variables))


def open_cluster(values: flags.FlagValues, **options: Any) -> tffrun.Cluster:
    """Connects to the workers that are named anywhere, or else starts some."""
    for name in ("timeout", "rewrites", "xla", "engine"):
        options[name] = getattr(values, name)
    if values.workers is not None and values.local_workers:
        raise errors.Error("Give --workers or --local_workers, not both.")
    if starts_workers(values):
        return tffrun.local(values.local_workers or 1, device=values.device, **options)
    if values.device != "auto":
        raise errors.Error(
            "--device is for local workers. Give it to each tffrun-worker instead."
        )
    token, tls = access(values)
    return tffrun.connect(values.workers, token=token, credentials=tls, **options)
