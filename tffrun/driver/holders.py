"""The trainer's way to the workers that hold records, which it calls *sites*."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tffrun.driver import asking, claims, masked_sums, resident_data
from tffrun.driver.resident_data import WorkerClientData
from tffrun.driver.settings import Settings
from tffrun.plan.blob import Blob
from tffrun.plan.values import ResidentDataset
from tffrun.privacy.fixed_point import Layout
from tffrun.transport import links, service
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs
from tffrun.transport.links import Link


@dataclasses.dataclass(frozen=True)
class Holders:
    """A site is known by its address, which for one that dials out is its name.

    Attributes:
        links: Returns those to all workers so far, as one may join late.
        new_context: Makes one for a check of the records, which cannot be compiled.
    """

    links: Callable[[], Sequence[Link]]
    settings: Settings
    new_context: Callable[[], Any]

    stating = staticmethod(claims.stating)
    one_round = staticmethod(masked_sums.one_round)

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
        self,
        site: str,
        selection: str = "",
        question: str = "",
        pooled: str = "",
        *,
        wants_outline: bool = False,
    ) -> Any:
        """Puts a `pb.Question`, and returns what the answer holds."""
        asked = pb.Question(
            selection=selection,
            question=question,
            pooled=pooled,
            claims=claims.current(),
            wants_outline=wants_outline,
        )
        return json.loads(self._call(site, service.ASK, asked).content)

    def add_up(
        self,
        sites: Sequence[str],
        selection: str,
        question: str,
        outline: str,
        like: np.ndarray,
    ) -> np.ndarray:
        """Returns the masked sum of the sites' numbers, each an array `like` that."""

        def in_round(name: bytes) -> np.ndarray:
            offers = {}
            for site in sites:
                asked = pb.Question(
                    selection=selection,
                    question=question,
                    claims=claims.current(),
                    outline=outline,
                    masking={"site": site, "round": name},
                )
                offers[self._link(site)] = self._call(site, service.ASK, asked).offer
            total = masked_sums.MaskedSum(offers, self.settings.patience)
            return total.add_up(Layout.of([like]))[0]

        return masked_sums.until_summed(in_round)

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
        link, patience = self._link(site), self.settings.patience
        return asking.ask(link, method, request, blobs, patience).answer

    def _link(self, site: str) -> Link:
        (link,) = (each for each in self.links() if each.endpoint.address == site)
        return link
