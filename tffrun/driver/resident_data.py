"""Handles to the clients whose data stays on their workers."""

import collections
import copy
import dataclasses
import secrets
from collections.abc import Mapping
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


class WorkerClientData:
    """The clients that workers offer, used like TFF's `ClientData`.

    Attributes:
        client_ids: Sorted.
        sizes: The number of records of each client, before any preprocessing.
    """

    def __init__(
        self,
        clients: Mapping[str, ResidentDataset],
        columns: Mapping[str, tf.TensorSpec],
    ) -> None:
        self.client_ids = sorted(clients)
        self.sizes = {name: resident.records for name, resident in clients.items()}
        self._clients = clients
        self._element_type = tff.types.tensorflow_to_type(
            collections.OrderedDict(sorted(columns.items()))
        )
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


def gather(descriptions: Mapping[str, pb.Description]) -> WorkerClientData:
    """Returns the clients that the workers at these addresses hold.

    An id that several workers have gets the worker's address after an @.
    """
    offers = {at: offer for at, offer in descriptions.items() if offer.resident_clients}
    check_alike(offers)
    held = [
        (at, each) for at, offer in offers.items() for each in offer.resident_clients
    ]
    holders = collections.Counter(client.id for _, client in held)
    clients = {
        c.id if holders[c.id] == 1 else f"{c.id}@{at}": ResidentDataset(
            c.id, (), at, c.size
        )
        for at, c in held
    }
    return WorkerClientData(clients, _specs(next(iter(offers.values()))))


def check_alike(offers: Mapping[str, pb.Description]) -> None:
    """Raises unless the workers have the same columns, and different records."""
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


def _specs(offer: pb.Description) -> dict[str, tf.TensorSpec]:
    return {c.name: tf.TensorSpec(list(c.shape), c.dtype) for c in offer.columns}


def _form(spec: tf.TensorSpec | None) -> str:
    return "absent" if spec is None else f"{spec.dtype.name} of shape {spec.shape}"
