"""A tuner's line to its chief."""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import grpc
from keras_tuner.engine.trial import Trial, TrialStatus
from keras_tuner.src import protos

from tffrun import errors
from tffrun.apps.tuning import protocol
from tffrun.launch import tf_config

_ATTEMPT_SECONDS = 5
_RETRY_SECONDS = 0.5
_REASON_LENGTH = 1000  # gRPC refuses large headers.


class ChiefClient:
    """Takes the place of KerasTuner's client, which waits an hour for a lost chief.

    Its calls raise `tffrun.Error` once the chief is lost.
    """

    def __init__(self, address: str, heartbeat_timeout: float) -> None:
        """Raises `grpc.RpcError` unless a chief is there."""
        self._address = address
        self._name = f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(2)}"
        self._channel = grpc.insecure_channel(
            address, protocol.options(heartbeat_timeout)
        )
        self._oracle = protos.get_service_grpc().OracleStub(self._channel)
        self._call = self._channel.unary_stream(protocol.ATTEND)(self._name.encode())
        silence = threading.Timer(_ATTEMPT_SECONDS, self._call.cancel)
        silence.start()
        try:
            next(self._call, None)
        except grpc.RpcError:
            self._channel.close()
            raise
        finally:
            silence.cancel()

    def wait(self) -> None:
        """Returns when the search has finished. For one thread, beside the trials'."""
        with self._calling():
            next(self._call, None)

    def trials(self) -> Iterator[Trial]:
        """Each must be ended before the next is asked for."""
        request = protos.get_service().CreateTrialRequest(tuner_id=self._name)
        while True:
            with self._calling():
                trial = Trial.from_proto(self._oracle.CreateTrial(request).trial)
            if trial.status == TrialStatus.STOPPED:
                return
            yield trial

    def complete(self, trial: Trial, metrics: Mapping[str, float]) -> None:
        request = protos.get_service().UpdateTrialRequest(
            trial_id=trial.trial_id, metrics=metrics
        )
        with self._calling():
            self._oracle.UpdateTrial(request)
        self._end(trial, TrialStatus.COMPLETED)

    def fail(self, trial: Trial, reason: str) -> None:
        self._end(trial, TrialStatus.FAILED, " ".join(reason.split()))

    def give_back(self, trial: Trial) -> None:
        self._end(trial, TrialStatus.INVALID)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def _end(self, trial: Trial, status: str, reason: str = "") -> None:
        trial.status = status
        request = protos.get_service().EndTrialRequest(trial=trial.to_proto())
        text = reason[:_REASON_LENGTH].encode(errors="replace")
        with self._calling():
            self._oracle.EndTrial(request, metadata=[(protocol.REASON_HEADER, text)])

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise errors.Error(
                f"Lost the chief at {self._address}: {error.details()}. To resume the "
                "search, start the chief and the tuners again."
            ) from None


def join(
    host: str,
    port: int,
    timeout: float,
    finished: Callable[[], object],
    heartbeat_timeout: float = protocol.HEARTBEAT_TIMEOUT,
) -> ChiefClient | None:
    """Waits for the chief. Returns None if the search has `finished` meanwhile."""
    deadline = time.monotonic() + timeout
    while not finished():
        try:
            # Looked up each time: a scheduler may name a host only once it runs.
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            found, problem = [], f"its name does not resolve ({error})"
        for *_, (resolved, *_) in found:
            address = tf_config.join_address(str(resolved), port)
            try:
                return ChiefClient(address, heartbeat_timeout)
            except grpc.RpcError:
                problem = f"no chief answers at {address}"
        if time.monotonic() >= deadline:
            raise errors.Error(
                f"Waited {timeout:g} s for the chief on {host}, but {problem}. Start "
                "it, or raise --timeout."
            )
        time.sleep(_RETRY_SECONDS)
    return None
