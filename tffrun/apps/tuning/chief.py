"""Serves a ledger to tuners, through KerasTuner's oracle service."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import grpc
from keras_tuner.engine.trial import Trial
from keras_tuner.src import protos
from keras_tuner.src.distribute.oracle_chief import OracleServicer

from tffrun import errors
from tffrun.apps.tuning import protocol
from tffrun.apps.tuning.ledger import Dismissed, Ledger
from tffrun.launch import tf_config

_MOST_TUNERS = 1000
_FAREWELL_SECONDS = 5


@contextlib.contextmanager
def serving(
    ledger: Ledger,
    host: str,
    port: int,
    heartbeat_timeout: float = protocol.HEARTBEAT_TIMEOUT,
) -> Iterator[int]:
    """Yields the port. On leaving, tells the tuners whether the search finished."""
    # A tuner holds one thread to attend, and another while it waits for a trial.
    with concurrent.futures.ThreadPoolExecutor(2 * _MOST_TUNERS) as threads:
        server = grpc.server(threads, options=protocol.options(heartbeat_timeout))
        servicer = _Servicer(ledger)
        protos.get_service_grpc().add_OracleServicer_to_server(servicer, server)
        methods = {
            protocol.METHOD: grpc.unary_stream_rpc_method_handler(servicer.attend)
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(protocol.SERVICE, methods)]
        )
        address = tf_config.join_address(host, port)
        try:
            port = server.add_insecure_port(address)
        except RuntimeError:
            raise errors.Error(
                f"The chief cannot listen on {address}. If the port is in use, give "
                "the chief another in TF_CONFIG."
            ) from None
        server.start()
        try:
            yield port
        finally:
            ledger.close()
            if ledger.record.finished:
                servicer.dismiss_all()
                server.stop(_FAREWELL_SECONDS).wait()
            server.stop(None).wait()


class _Servicer(OracleServicer):
    """KerasTuner's service, with attendance and the reasons for failures."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._ledger = ledger
        self._partings: list[threading.Event] = []

    def attend(self, name: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        tuner, parting = name.decode(errors="replace"), threading.Event()
        self._partings.append(parting)
        with _answering(context):
            self._ledger.arrive(tuner)
        try:
            if context.add_callback(parting.set):
                yield b""
                parting.wait()
        finally:
            self._ledger.leave(tuner)

    def dismiss_all(self) -> None:
        for parting in self._partings:
            parting.set()

    def CreateTrial(self, request: Any, context: grpc.ServicerContext) -> Any:
        with _answering(context):
            return super().CreateTrial(request, context)

    def UpdateTrial(self, request: Any, context: grpc.ServicerContext) -> Any:
        with _answering(context):
            return super().UpdateTrial(request, context)

    def EndTrial(self, request: Any, context: grpc.ServicerContext) -> Any:
        trial = Trial.from_proto(request.trial)
        reason = dict(context.invocation_metadata()).get(protocol.REASON_HEADER, b"")
        trial.message = reason.decode(errors="replace") or None
        with _answering(context):
            self._ledger.end_trial(trial)
        return protos.get_service().EndTrialResponse()


@contextlib.contextmanager
def _answering(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Dismissed:
        context.abort(grpc.StatusCode.ABORTED, "it has stopped")
