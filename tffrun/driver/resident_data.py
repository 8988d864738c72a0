"""Handles to the clients whose data stays on their workers."""

import collections
import copy
import dataclasses
import json
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tffrun import errors
from tffrun.driver import handles
from tffrun.driver.handles import DatasetHandle, Preprocess
from tffrun.graphs import effects
from tffrun.plan.blob import Blob
from tffrun.plan.values import ResidentDataset
from tffrun.transport import protocol_pb2 as pb

Ask = Callable[[str, pb.Question], pb.Answer]


@dataclasses.dataclass(frozen=True)
class Holders:
    """The workers that hold clients, by their addresses. It is for the trainer.

    Attributes:
        digests: One for each worker's records.
        new_context: Makes one for a check of the records, which cannot be compiled.
    """

    addresses: list[str]
    guarded: list[str]
    digests: list[str]
    _ask: Ask
    new_context: Callable[[], Any]

    def ask(self, selection: str = "", question: str = "") -> dict[str, Any]:
        """Puts a `pb.Question` to each, and returns what their answers hold."""
        asked = pb.Question(selection=selection, question=question)
        return {at: json.loads(self._ask(at, asked).content) for at in self.addresses}

    def select(
        self,
        selection: str,
        specs: Mapping[str, tf.TensorSpec],
        sizes: Mapping[str, Mapping[str, int]],
        ids: Mapping[str, Collection[str]],
    ) -> "WorkerClientData":
        """Returns clients with the records of a selection, whose columns have `specs`.

        An id that several workers have gets the worker's address after an @.

        Args:
            sizes: For each worker, those clients and their numbers of records.
            ids: For each worker, all of its clients' ids.
        """
        holders = collections.Counter(id_ for each in ids.values() for id_ in each)
        clients = {
            id_ if holders[id_] == 1 else f"{id_}@{address}": ResidentDataset(
                id_, (), address, size, selection=selection
            )
            for address, own in sizes.items()
            for id_, size in own.items()
        }
        columns = collections.OrderedDict(sorted(specs.items()))
        return WorkerClientData(clients, tff.types.tensorflow_to_type(columns), self)


class WorkerClientData:
    """The clients that workers offer, used like TFF's `ClientData`.

    Attributes:
        client_ids: Sorted.
        sizes: The number of records of each client, before any preprocessing.
    """

    def __init__(
        self,
        clients: Mapping[str, ResidentDataset],
        element_type: tff.Type,
        holders: Holders,
    ) -> None:
        self.client_ids = sorted(clients)
        self.sizes = {name: resident.records for name, resident in clients.items()}
        self.holders, self._clients = holders, clients
        self._element_type = element_type
        self._transforms: tuple[Blob, ...] = ()
        self._varies = self._is_made_once = False

    @property
    def element_type_structure(self) -> Any:
        return tff.types.type_to_tf_tensor_specs(self._element_type)

    def create_tf_dataset_for_client(self, client_id: str) -> DatasetHandle:
        if client_id not in self._clients:
            raise ValueError(f"No worker holds a client with the id {client_id!r}.")
        resident = dataclasses.replace(
            self._clients[client_id], transforms=self._transforms, varies=self._varies
        )
        if self._is_made_once:
            resident = dataclasses.replace(resident, name=secrets.token_bytes(16))
        return DatasetHandle(resident, self._element_type)

    def preprocess(self, preprocess_fn: Preprocess) -> "WorkerClientData":
        """Traces `preprocess_fn` once, for the workers to apply to each client."""
        graph, element_type = handles.trace(preprocess_fn, self._element_type)
        transform = Blob(graph.SerializeToString(deterministic=True))
        found = effects.of(graph)
        made = copy.copy(self)  # It shares the clients, of which there may be many.
        made._element_type = element_type
        made._transforms += (transform,)
        made._varies |= bool(found.all & effects.VARYING)
        # As with a `ClientData`, what making a dataset draws is drawn once for it.
        made._is_made_once |= not found.can_run_again(on_steady_data=not self._varies)
        return made


def gather(
    descriptions: Mapping[str, pb.Description], ask: Ask, new_context: Callable[[], Any]
) -> WorkerClientData:
    """Returns the clients that the workers at these addresses hold."""
    offers = {at: offer for at, offer in descriptions.items() if offer.resident_clients}
    if not offers:
        raise errors.Error("No worker holds data. Start them with --data=PATH.")
    first, *_ = offers
    by_digest: dict[str, str] = {}
    for address, offer in offers.items():
        if odd := _specs(offer).items() ^ _specs(offers[first]).items():
            name = min(name for name, _ in odd)
            ours, theirs = (_form(_specs(o).get(name)) for o in (offers[first], offer))
            raise errors.Error(
                f"The workers' records differ: column {name!r} is {ours} at {first}, "
                f"and {theirs} at {address}. See the workers' --rename_columns, "
                "--text_columns and --ignore_columns."
            )
        other = by_digest.setdefault(offer.records_digest, address)
        if offer.records_digest and other != address:
            raise errors.Error(
                f"Both {other} and {address} hold a client "
                f"{offer.resident_clients[0].id!r} with the same records, which would "
                "count twice. Name only one of them."
            )
    guarded = [address for address, offer in offers.items() if offer.is_guarded]
    digests = [offer.records_digest for offer in offers.values()]
    holders = Holders(list(offers), guarded, digests, ask, new_context)
    sizes = {at: {c.id: c.size for c in o.resident_clients} for at, o in offers.items()}
    return holders.select("", _specs(offers[first]), sizes, sizes)


def _specs(offer: pb.Description) -> dict[str, tf.TensorSpec]:
    return {c.name: tf.TensorSpec(list(c.shape), c.dtype) for c in offer.columns}


def _form(spec: tf.TensorSpec | None) -> str:
    return "absent" if spec is None else f"{spec.dtype.name} of shape {spec.shape}"
