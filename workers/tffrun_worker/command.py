"""Serves TFF's client work to drivers.

Usage: tffrun-worker [--port=8000] [--device=auto]
       tffrun-worker --connect=DRIVER:PORT --name=NAME

A worker with --data is guarded. Any other runs every graph that it is sent, unless it
has --guarded. Without a token in TFFRUN_TOKEN or --token_file, a worker serves only its
own host.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import re
import signal
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from absl import flags

from tffrun import errors
from tffrun.commands import entry
from tffrun.engines.compiled import store
from tffrun.launch import progress, startup, tf_config
from tffrun.transport import ports
from tffrun.transport.credential_files import Certificates, find_token
from tffrun.transport.credentials import Credentials
from tffrun_worker import access, calls, dialler, hardware, server, visits
from tffrun_worker.guard.audit import AuditLog
from tffrun_worker.guard.rules import MIN_COUNT, Rules, state_folder_for

if TYPE_CHECKING:
    from tffrun.records.site import Site
    from tffrun_worker.guard.site_budget import SiteBudget
    from tffrun_worker.model_folder import ModelFolder
    from tffrun_worker.worker import Worker

_DEFAULT_PORT = 8000
_MAX_GRPC_MESSAGE_BYTES = 2**31 - 1
_FOR_PREDICTING = (
    *("column_names", "rename_columns", "missing_values", "decimal", "date_columns"),
    *("date_format", "latest_year", "image_size"),
)

_log = logging.getLogger(__name__)


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()

    def text(name: str, default: str | None, about: str) -> None:
        flags.DEFINE_string(name, default, about, flag_values=values)

    def number(
        name: str,
        default: int | None,
        about: str,
        least: int | None = None,
        most: int | None = None,
    ) -> None:
        flags.DEFINE_integer(name, default, about, least, most, flag_values=values)

    def names(name: str, about: str) -> None:
        flags.DEFINE_list(name, [], about, flag_values=values)

    def switch(name: str, about: str) -> None:
        flags.DEFINE_bool(name, False, about, flag_values=values)

    number("port", None, "0 picks one. By default, TF_CONFIG's or else 8000.", 0, 65535)
    text("host", None, "The address to listen on. By default, every interface.")
    text(
        "socket",
        None,
        "Listen on this Unix socket, for this user only, and on no port.",
    )
    text("connect", None, "Dial the driver at this HOST:PORT, and open no port.")
    text("name", None, "For --connect. By default the certificate's, or this host's.")
    text("device", "auto", "auto, cpu, gpu, gpu:N, or xla_cpu, a stand-in for a GPU.")
    text("token_file", None, "A file with the token. By default, TFFRUN_TOKEN.")
    switch("insecure", "Serve or dial any host without a token.")
    text("tls_cert", None, "Use TLS, with the certificate in this PEM file.")
    text("tls_key", None, "The key of --tls_cert.")
    text(
        "tls_ca", None, "A roster, or an authority, that drivers' certificates are in."
    )
    names("drivers", "Those of the roster that may send work. By default `driver`.")
    text("data", None, "Offer the clients in this file or folder, which stay here.")
    text("client_column", None, "The column of --data that names each row's client.")
    names("text_columns", "Columns of --data that are categories, not numbers.")
    names("ignore_columns", "Columns of --data that are not offered.")
    names("column_names", "The header of a table that has none.")
    names("rename_columns", "Other names for columns of --data, as OLD:NEW.")
    names("missing_values", "Codes for no value, such as -999, or COLUMN:CODE.")
    text("layout", None, "What the levels of a folder name, as in client/class.")
    number("latest_year", None, "The latest year that one of two digits can be.", 100)
    about = "The decimal mark of --data, where it is ambiguous."
    flags.DEFINE_enum("decimal", None, [".", ","], about, flag_values=values)
    names("date_columns", "Columns of --data that are dates, not numbers.")
    text("date_format", None, "How --data writes dates: %d/%m/%Y, unix, excel, ...")
    number("image_size", None, "Resize the images of --data to this many pixels.", 1)
    text(
        "state_dir",
        None,
        "For clients' states and privacy ledgers. By default, ~/.local/state/tffrun.",
    )
    text("model_dir", None, "Keep a finished run's model and this site's scores here.")
    about = (
        "Run only listed ops, and let only totals leave. By default, on with --data."
    )
    flags.DEFINE_bool("guarded", None, about, flag_values=values)
    text("approved", None, "A file of the digests that may read --data.")
    text("rehearsal", None, "List here, for --approved, each digest that reads --data.")
    number("min_count", MIN_COUNT, "Report no value that fewer records have.", 1)
    number(
        "min_sites",
        None,
        "Let totals leave only in masked sums over this many sites.",
        2,
    )
    for name, default, most, about in [
        (
            "dp_epsilon",
            None,
            1e3,
            "The privacy that each record may lose, over all runs.",
        ),
        ("dp_delta", 1e-5, 0.1, "The delta of --dp_epsilon."),
    ]:
        flags.DEFINE_float(name, default, about, 1e-300, most, flag_values=values)
    text("audit_log", None, "Add a line of JSON to this file for each call.")
    number(
        "max_concurrent_computation_calls",
        -1,
        "Clients to run at once on each device. By default one a core, or 2 a GPU.",
    )
    number("threads_per_client", 1, "CPU threads that one op may use.", 1)
    number("cache_megabytes", 2048, "For graphs and data kept between rounds.", 0)
    text("compile_cache", None, "Keep compiled code here. By default, ~/.cache/tffrun.")
    number("compile_cache_megabytes", 1024, "The limit of --compile_cache.", 0)
    number("max_held_megabytes", 32768, "For what running calls were sent.", 1)
    number(
        "grpc_max_message_length_megabytes",
        2047,
        "The largest message that TFF's own RemoteExecutor may send.",
        1,
    )
    number("drain_seconds", 10, "How long running work may go on after SIGTERM.", 0)
    number(
        "health_port", None, "Also answer health checks here, without TLS.", 1, 65535
    )
    number("metrics_port", None, "Serve Prometheus metrics here.", 1, 65535)
    switch("check", "Train a few steps on each device and engine, report, and exit.")
    text("share", "0/1", "I/N: be worker I of N on this host, with one GPU in turn.")
    number("parent", None, "Exit when the process with this id has.", 1)
    return values


def main() -> None:
    values = define_flags()
    entry.run(lambda _: _run(values), values, __doc__)


def _run(values: flags.FlagValues) -> int:
    request = _hardware_request(values)
    if values.check:
        devices = hardware.claim(request)
        from tffrun_worker import check

        return check.report(devices)

    audit = None if values.audit_log is None else AuditLog(values.audit_log)
    if values.parent:
        watch = functools.partial(_exit_after, values.parent, values.socket, audit)
        threading.Thread(target=watch, daemon=True).start()
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))

    host = (values.host or "").strip("[]")
    own = _credentials(values)
    is_guarded = bool(values.data) if values.guarded is None else values.guarded
    rules = Rules.of(
        is_guarded,
        values.approved,
        values.min_count,
        values.rehearsal,
        values.min_sites,
    )
    listener = (
        _listen(values, host, own, audit)
        if values.connect is None
        else _dial(values, own, audit)
    )
    try:
        if values.health_port:
            listener.open_port(host, values.health_port)
        worker, methods = _start(values, request, host, rules, own)
        if values.data and not is_guarded:
            _log.warning("--noguarded: a driver can read every record of --data.")
        own.say_roster()
        if values.min_sites and not own.roster():
            _log.warning("Without a roster, a driver can invent sites for --min_sites.")
        has_credentials = own.token or own.ca
        if values.insecure and not has_credentials:
            _log.warning(
                "--insecure: whoever %s can run code here.",
                "answers" if values.connect else "reaches this port",
            )
        elif not (has_credentials or values.socket or values.connect):
            _log.info("No token, so only this host is served. %s", access.HOW_TO_OPEN)
        if values.socket:
            where = f"on {ports.SOCKET}{values.socket}"
        elif isinstance(listener, server.Server):
            where = "on " + tf_config.join_address(host or "0.0.0.0", listener.port)
        else:
            where = f"to dial {listener.address}"
        listener.serve(methods)
        names = ", ".join(map(str, worker.slots.devices))
        print(f"tffrun-worker ready {where} ({names})", flush=True)
        _serve_until(signals, listener, values.drain_seconds)
    finally:
        if audit:
            audit.close()
        listener.stop()
    logging.shutdown()
    os._exit(0)  # A normal exit would wait for any op that cannot be cancelled.


def _credentials(values: flags.FlagValues) -> Credentials:
    if values.socket:
        others = "port", "connect", "token_file", "tls_cert", "tls_ca"
        if given := next((name for name in others if values[name].present), None):
            raise errors.Error(f"A worker with --socket takes no --{given}.")
        return Credentials()
    files = Certificates(values.tls_cert, values.tls_key, values.tls_ca)
    own = Credentials.of(find_token(file=values.token_file), files)
    host = tf_config.split_address(values.connect)[0] if values.connect else ""
    return access.trusting_drivers(own, values.drivers, host)


def _listen(
    values: flags.FlagValues, host: str, own: Credentials, audit: AuditLog | None
) -> server.Server:
    if values.name is not None:
        raise errors.Error("--name is for a worker that dials out, with --connect.")
    listener = server.Server(
        ports.SOCKET + values.socket if values.socket else host,
        0 if values.socket else _port(values),
        access.Access(own, values.insecure),
        min(values.grpc_max_message_length_megabytes << 20, _MAX_GRPC_MESSAGE_BYTES),
        None if values.parent or values.socket else visits.Visits(),
        audit,
    )
    if values.socket:
        os.chmod(values.socket, 0o600)  # No call is served yet.
    return listener


def _dial(
    values: flags.FlagValues, own: Credentials, audit: AuditLog | None
) -> dialler.Dialler:
    if values.port is not None:
        raise errors.Error("A worker with --connect opens no port. Leave --port out.")
    return dialler.Dialler(values.connect, values.name, own, values.insecure, audit)


def _start(
    values: flags.FlagValues,
    request: hardware.Request,
    host: str,
    rules: Rules,
    own: Credentials,
) -> tuple["Worker", dict[str, calls.Method]]:
    """Loads the data, and then TensorFlow, so that bad data fails at once."""
    model_folder = _model_folder(values) if values.model_dir else None
    budget = _budget(values) if values.dp_epsilon else None
    site = (
        _site(values, rules.is_guarded, budget.salt if budget else "")
        if values.data
        else None
    )
    devices = hardware.claim(request)
    from tffrun_worker import executor_service, shard_service
    from tffrun_worker.worker import Worker

    worker = Worker(
        devices,
        values.cache_megabytes << 20,
        values.max_held_megabytes << 20,
        site,
        store.Store(
            Path(values.compile_cache or store.default_folder()).expanduser(),
            values.compile_cache_megabytes << 20,
        ),
        rules,
        values.state_dir,
        model_folder,
        own,
        budget,
    )
    if values.metrics_port:
        from tffrun_worker import metrics

        metrics.serve(worker, host, values.metrics_port)
    methods = shard_service.methods(worker)
    if not values.connect:  # TFF's own RemoteExecutor cannot listen.
        methods |= executor_service.methods(worker)
    return worker, methods


def _model_folder(values: flags.FlagValues) -> "ModelFolder":
    from tffrun_worker.model_folder import ModelFolder

    if not values.data:
        raise errors.Error("--model_dir is for a worker with --data.")
    reading = {name: getattr(values, name) for name in _FOR_PREDICTING}
    return ModelFolder(values.model_dir, {n: v for n, v in reading.items() if v})


def _budget(values: flags.FlagValues) -> "SiteBudget":
    from tffrun_worker.guard.site_budget import SiteBudget

    if not (values.data and values.approved):
        raise errors.Error(
            "--dp_epsilon needs --data and --approved, as only approval shows that a "
            "graph adds the noise that it is charged for. See docs/privacy.md."
        )
    folder, data = state_folder_for(values.state_dir), Path(values.data).expanduser()
    clients = (
        f"--client_column={values.client_column or ''} --layout={values.layout or ''}"
    )
    return SiteBudget(folder, data, clients, values.dp_epsilon, values.dp_delta)


def _site(values: flags.FlagValues, is_guarded: bool = False, salt: str = "") -> "Site":
    from tffrun.records.options import ReadOptions
    from tffrun.records.site import Site
    from tffrun.runs import migrations

    names = {field.name for field in dataclasses.fields(ReadOptions)}.intersection(
        values
    )
    options = ReadOptions(**{name: getattr(values, name) for name in names})
    with progress.reporting("Reading the data"):
        path = Path(values.data).expanduser()
        return Site(
            path,
            options,
            values.min_count,
            migrations.split_at_site,
            is_guarded=is_guarded,
            salt=salt,
        )


def _serve_until(signals: list[int], listener: calls.Calls, drain: float) -> None:
    while not signals:
        listener.check()
        time.sleep(0.05)
    listener.drain()
    deadline = time.monotonic() + drain
    while signals == [signal.SIGTERM] and time.monotonic() < deadline:
        if listener.is_idle:
            return
        time.sleep(0.05)


def _exit_after(pid: int, socket: str | None, audit: AuditLog | None) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    if audit:
        audit.close()
    if socket:  # The parent was killed, and has left its folder behind.
        with contextlib.suppress(OSError):
            os.unlink(socket)
            os.rmdir(os.path.dirname(socket))
    os._exit(0)


def _hardware_request(values: flags.FlagValues) -> hardware.Request:
    share = re.fullmatch(r"(\d+)/(\d+)", values.share)
    if not share or int(share[1]) >= int(share[2]):
        raise errors.Error(f"--share must be I/N with I below N, not {values.share!r}.")
    slots = values.max_concurrent_computation_calls
    return hardware.Request(
        *startup.parse_device(values.device),
        share=(int(share[1]), int(share[2])),
        slots=slots if slots > 0 else None,
        threads=values.threads_per_client,
    )


def _port(values: flags.FlagValues) -> int:
    if values.port is not None:
        return values.port
    if (config := tf_config.from_environment()) is None:
        return _DEFAULT_PORT
    if config.task not in config.workers or config.task is None:
        role = f"is {config.task.name}" if config.task else "is missing"
        raise errors.Error(
            f"TF_CONFIG's task {role}, but tffrun-worker runs the tasks of type "
            '"worker". The chief is the driver. Mend the task, or give --port.'
        )
    if warning := tf_config.mismatch(config):
        _log.warning("%s", warning)
    return config.task.port
