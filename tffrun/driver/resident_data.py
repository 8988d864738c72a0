"""Handles to the clients whose data stays on their workers."""

import collections
import dataclasses
import secrets
from collections.abc import Callable, Mapping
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
        new_context: Makes one for a survey of the records, which cannot be compiled.
    """

    addresses: list[str]
    guarded: list[str]
    _ask: Ask
    new_context: Callable[[], Any]

    def ask(self, **fields: Any) -> dict[str, pb.Answer]:
        """Puts a `pb.Question` to each."""
        question = pb.Question(**fields)
        return {address: self._ask(address, question) for address in self.addresses}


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
        is_made_once: bool = False,
    ) -> None:
        self.client_ids = sorted(clients)
        self.sizes = {name: resident.records for name, resident in clients.items()}
        self.holders, self._clients = holders, clients
        self._element_type = element_type
        self._is_made_once = is_made_once

    @property
    def element_type_structure(self) -> Any:
        return tff.types.type_to_tf_tensor_specs(self._element_type)

    def create_tf_dataset_for_client(self, client_id: str) -> DatasetHandle:
        if client_id not in self._clients:
            raise ValueError(f"No worker holds a client with the id {client_id!r}.")
        resident = self._clients[client_id]
        if self._is_made_once:
            resident = dataclasses.replace(resident, name=secrets.token_bytes(16))
        return DatasetHandle(resident, self._element_type)

    def preprocess(self, preprocess_fn: Preprocess) -> "WorkerClientData":
        """Traces `preprocess_fn` once, for the workers to apply to each client."""
        graph, element_type = handles.trace(preprocess_fn, self._element_type)
        transform = Blob(graph.SerializeToString(deterministic=True))
        found = effects.of(graph)
        varies = bool(found.all & effects.VARYING)
        steady = not any(resident.varies for resident in self._clients.values())
        clients = {
            name: dataclasses.replace(
                resident,
                transforms=(*resident.transforms, transform),
                varies=resident.varies or varies,
            )
            for name, resident in self._clients.items()
        }
        # As with a `ClientData`, what making a dataset draws is drawn once for it.
        once = not found.can_run_again(on_steady_data=steady)
        once |= self._is_made_once
        return WorkerClientData(clients, element_type, self.holders, once)


def gather(
    descriptions: Mapping[str, pb.Description], ask: Ask, new_context: Callable[[], Any]
) -> WorkerClientData:
    """Returns the clients that the workers at these addresses hold."""
    offers = {at: offer for at, offer in descriptions.items() if offer.resident_clients}
    if not offers:
        raise errors.Error("No worker holds data. Start them with --data=PATH.")
    first, *_ = offers
    element_type = _element_type(offers[first])

    clients: dict[str, ResidentDataset] = {}
    for address, offer in offers.items():
        if (other := _element_type(offer)) != element_type:
            raise errors.Error(
                f"The workers' records differ: {first} has {element_type}, and "
                f"{address} has {other}. Give them the same columns and types."
            )
        for client in offer.resident_clients:
            if client.id in clients:
                raise errors.Error(
                    f"Both {clients[client.id].owner} and {address} hold a client "
                    f"{client.id!r}. Give each client an id of its own."
                )
            clients[client.id] = ResidentDataset(client.id, (), address, client.size)
    guarded = [address for address, offer in offers.items() if offer.is_guarded]
    holders = Holders(list(offers), guarded, ask, new_context)
    return WorkerClientData(clients, element_type, holders)


def _element_type(offer: pb.Description) -> tff.Type:
    return tff.types.tensorflow_to_type(
        collections.OrderedDict(
            (column.name, tf.TensorSpec(list(column.shape), column.dtype))
            for column in offer.columns
        )
    )
