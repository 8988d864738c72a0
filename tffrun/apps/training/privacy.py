"""The privacy that rounds of clipped and noised updates spend."""

import secrets

import dp_accounting
import numpy as np

from tffrun.apps.training.settings import Settings

# dp_accounting's default orders include fractions, whose series may not converge.
_ORDERS = [*range(2, 65), 96, 128, 256, 512]


def poisson_sample(count: int, rate: float) -> np.ndarray:
    """Picks each of `count` places with the chance `rate`, by the system's randomness.

    The accountant assumes that nobody can tell who was picked, so no seed may fix it.
    """
    draws = np.frombuffer(secrets.token_bytes(8 * count), np.uint64) >> 11
    return np.flatnonzero(draws / 2**53 < rate)


class Budget:
    """Epsilon for adding or removing one client, by Rényi accounting."""

    def __init__(self, settings: Settings) -> None:
        assert settings.clients_per_round and settings.clients
        self._rate = settings.clients_per_round / settings.clients
        self._noise = dp_accounting.GaussianDpEvent(settings.dp_noise_multiplier)
        self._delta = settings.dp_delta

    def epsilon(self, rounds: int) -> float:
        sampled = dp_accounting.PoissonSampledDpEvent(self._rate, self._noise)
        return self._spent(sampled, rounds)

    def statement(self, rounds: int) -> str:
        return (
            f"Privacy spent for each client: epsilon {self.epsilon(rounds):.3g} at "
            f"delta {self._delta:g}. This assumes Poisson sampling at rate "
            f"{self._rate:.3g} and that who took part stays secret; without that it "
            f"is at most {self._spent(self._noise, rounds):.3g}. It covers the "
            "weights, not the held-out metrics or the encoding."
        )

    def _spent(self, each_round: dp_accounting.DpEvent, rounds: int) -> float:
        accountant = dp_accounting.rdp.RdpAccountant(_ORDERS)
        return float(accountant.compose(each_round, rounds).get_epsilon(self._delta))
