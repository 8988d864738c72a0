"""The trainer's way to the workers that hold records, which it calls *sites*."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tffrun.driver import asking, claims, resident_data
from tffrun.driver.resident_data import WorkerClientData
from tffrun.driver.settings import Settings
from tffrun.plan.blob import Blob
from tffrun.plan.values import ResidentDataset
from tffrun.transport import links, service
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs


@dataclasses.dataclass(frozen=True)
class Holders:
    """A site is known by its address, which for one that dials out is its name.

    Attributes:
        links: Returns those to all workers so far, as one may join late.
        new_context: Makes one for a check of the records, which cannot be compiled.
    """

    links: Callable[[], Sequence[links.Link]]
    settings: Settings
    new_context: Callable[[], Any]

    stating = staticmethod(claims.stating)

    def present(self) -> dict[str, pb.Description]:
        """Returns what each site that is up said of itself when it last connected."""
        return {
            link.endpoint.address: connection.description
            for link in self.links()
            if (connection := link.connection)
            and connection.description.resident_clients
        }

    def refresh(self) -> None:
        """Has each site describe itself anew, as it may have restarted unnoticed."""
        for link in self.links():
            if connection := link.connection:
                fresh = link.describe(connection, self.settings.heartbeat_timeout)
                connection.description = fresh or connection.description

    def everyone(self) -> dict[str, pb.Description]:
        """Like `present`, but first waits for any worker that is down."""
        links.wait_for(self.links(), self.settings.timeout)
        return self.present()

    def absent(self) -> str:
        """Returns a line for each worker that is down, with the reason."""
        return links.report(link for link in self.links() if not link.connection)

    def check_alike(self, offers: Mapping[str, pb.Description]) -> None:
        resident_data.check_alike(offers)

    def ask(
        self, site: str, selection: str = "", question: str = "", pooled: str = ""
    ) -> Any:
        """Puts a `pb.Question`, and returns what the answer holds."""
        asked = pb.Question(
            selection=selection,
            question=question,
            pooled=pooled,
            claims=claims.current(),
        )
        return json.loads(self._call(site, service.ASK, asked).content)

    def deliver(self, site: str, files: Mapping[str, bytes], scoring: str) -> None:
        blobs = {name: Blob(content) for name, content in sorted(files.items())}
        delivery = pb.Delivery(
            files={name: Blobs().refer(blob) for name, blob in blobs.items()},
            scoring=scoring,
            claims=claims.current(),
        )
        self._call(site, service.DELIVER, delivery, list(blobs.values()))

    def select(
        self,
        selection: str,
        specs: Mapping[str, tf.TensorSpec],
        clients: Mapping[str, tuple[str, str, int, str]],
    ) -> WorkerClientData:
        """Returns clients with the records of a selection, whose columns have `specs`.

        Args:
            clients: For each id, the client's site, its id there, its size, and the
                digest of the site's records.
        """
        residents = {
            name: ResidentDataset(
                own, (), site, size, selection=selection, digest=digest
            )
            for name, (site, own, size, digest) in clients.items()
        }
        return WorkerClientData(residents, specs)

    def _call(
        self, site: str, method: str, request: Any, blobs: Sequence[Blob] = ()
    ) -> pb.Answer:
        (link,) = (each for each in self.links() if each.endpoint.address == site)
        return asking.ask(link, method, request, blobs, self.settings)
