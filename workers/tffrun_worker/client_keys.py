"""Derives the key of each client's unseeded draws."""

import functools
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.errors import Malformed
from tffrun.execution.cache import Cache
from tffrun.execution.residents import SECRET
from tffrun.graphs.ir import outline
from tffrun.plan import keys
from tffrun.plan.blob import Blob
from tffrun.plan.clients import Client, Shared
from tffrun.plan.passes import Pass
from tffrun.plan.values import Dataset, ResidentDataset, Value
from tffrun.transport import values
from tffrun.transport.blobs import Blobs


class ClientKeys:
    """One shard's. The driver knows `key`, so noise that follows from it hides nothing.

    So a client whose data lives here also gets this process's secret in its key, and
    all that it is asked. Otherwise two different questions under one key would get
    the same noise, which their difference would cancel.
    """

    def __init__(self, key: bytes, pass_: Pass, shared: Shared, cache: Cache) -> None:
        self._key, self._pass, self._shared, self._cache = key, pass_, shared, cache

    def client(
        self, index: int, own: Sequence[Value], *, has_state: bool = False
    ) -> Client:
        """`has_state` says that some of its values were kept here."""
        key = keys.derive(self._key, index)
        if has_state or self._shared.residents or ResidentDataset in map(type, own):
            key = keys.derive(key, SECRET, self._question, self._digests(own))
        return Client(index, own, key)

    @functools.cached_property
    def _question(self) -> bytes:
        routines = filter(None, (self._pass.work, self._pass.fold))
        graphs = [(self._outline(each.graph), each.inputs) for each in routines]
        return keys.derive(b"", graphs, self._digests(self._shared.values))

    def _digests(self, given: Iterable[Value]) -> list[object]:
        return [self._digest(value) for value in given]

    def _digest(self, value: Value) -> object:
        if isinstance(value, np.ndarray):
            tensor = values.encode_tensor(value, Blobs())
            return hashlib.sha256(tensor.SerializeToString()).digest()
        if isinstance(value, Dataset):
            return value.recipe.digest
        assert isinstance(value, ResidentDataset), "A kept tensor has been read by now."
        return (
            value.client_id,
            value.selection,
            value.name,
            list(map(self._outline, value.transforms)),
        )

    def _outline(self, graph: Blob) -> bytes:
        if (found := self._cache.get((outline, graph.digest))) is None:
            try:
                found = outline.digest(GraphDef.FromString(bytes(graph.data)))
            except (DecodeError, KeyError):
                raise Malformed("A graph cannot be read.") from None
            self._cache.put((outline, graph.digest), found, 0)
        return found
