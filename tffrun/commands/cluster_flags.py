"""The flags by which a command finds its workers, or starts them."""

import os
from typing import Any

from absl import flags

import tffrun
from tffrun import errors
from tffrun.driver import settings
from tffrun.launch import discovery
from tffrun.transport.credential_files import Certificates, find_token


def define_access(values: flags.FlagValues) -> None:
    """Defines the flags that reach workers which are running already."""
    for name, text in {
        "workers": "Addresses of running workers, such as gpu1:8000,gpu2:8000. By "
        "default those in TFFRUN_WORKERS, or else TF_CONFIG.",
        "listen": "HOST:PORT, on which to wait for workers that dial out.",
        "token_file": "A file with the workers' token. By default, TFFRUN_TOKEN.",
        "tls_ca": "A roster, or an authority, that the workers' certificates are in.",
        "tls_cert": "This driver's certificate, for --listen or workers that ask.",
        "tls_key": "The key of --tls_cert.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values=values)
    flags.DEFINE_integer(
        "wait_for",
        None,
        "How many workers to wait for with --listen. By default all of --sites, or all "
        "in the roster, or else one.",
        lower_bound=1,
        flag_values=values,
    )
    flags.DEFINE_list(
        "sites",
        [],
        "The names of those that may join, with --listen.",
        flag_values=values,
    )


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
    flags.DEFINE_integer(
        "quorum",
        None,
        "How many sites a round needs. By default all, and a lost one stops the run.",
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


def access(values: flags.FlagValues) -> tuple[str | None, Certificates]:
    files = Certificates(values.tls_cert, values.tls_key, values.tls_ca)
    return find_token(file=values.token_file), files


def listens(values: flags.FlagValues) -> bool:
    if values.listen is None:
        for name in ("wait_for", "sites"):
            if getattr(values, name):
                raise errors.Error(f"--{name} needs --listen=HOST:PORT.")
    elif values.workers is not None or getattr(values, "local_workers", None):
        raise errors.Error("Give only one of --listen, --workers and --local_workers.")
    return values.listen is not None


def owns_workers(values: flags.FlagValues) -> bool:
    """Whether only this process has the workers, as it starts them or they dial it."""
    variables = map(os.environ.get, (discovery.WORKERS_VARIABLE, "TF_CONFIG"))
    is_unnamed = values.workers is None and not any(variables)
    return listens(values) or bool(values.local_workers) or is_unnamed


def open_cluster(values: flags.FlagValues, **options: Any) -> tffrun.Cluster:
    """Connects to the workers that are named anywhere, or else starts some."""
    for name in ("timeout", "rewrites", "xla", "engine"):
        options[name] = getattr(values, name)
    if values.workers is not None and values.local_workers:
        raise errors.Error("Give --workers or --local_workers, not both.")
    if owns_workers(values) and not listens(values):
        if values.quorum:
            raise errors.Error("--quorum is for sites. Give --listen or --workers.")
        return tffrun.local(values.local_workers or 1, device=values.device, **options)
    if values.device != "auto":
        raise errors.Error(
            "--device is for local workers. Give it to each tffrun-worker instead."
        )
    options["token"], options["credentials"] = access(values)
    options["quorum"] = values.quorum
    if listens(values):
        return tffrun.listen(
            values.listen, values.wait_for, sites=values.sites, **options
        )
    return tffrun.connect(values.workers, **options)
