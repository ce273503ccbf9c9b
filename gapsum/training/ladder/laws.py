"""Fits scaling laws to the results of small runs. This module needs no torch.

N is a model's parameters outside its embedding matrix, and D the source and target tokens that it was trained on.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Published exponents of the loss lie between 0.07 and 0.4.
_LOSS_EXPONENT_BOUNDS = 0.05, 1.0


class ProbeScores(NamedTuple):
    """How well a model summarized the rows of `--probe`."""

    rouge1: float
    bits_per_byte: float


@dataclass(frozen=True)
class Rung:
    """One size of model after one length of training, at each learning rate that was tried."""

    width: int
    parameters: int
    steps: int
    tokens: float
    # The validation loss on removed gaps, by learning rate.
    losses: Mapping[float, float]
    # These belong to the run with the lowest loss, if that had a probe.
    probe: ProbeScores | None = None

    @property
    def best_tried_rate(self) -> float:
        """The learning rate whose run had the lowest loss."""
        return min(self.losses, key=lambda rate: self.losses[rate])

    @property
    def lowest_loss(self) -> float:
        """The loss of that run."""
        return self.losses[self.best_tried_rate]

    @property
    def is_bracketed(self) -> bool:
        """Whether a lower and a higher learning rate were both worse. If not, the best may lie beyond those tried."""
        return min(self.losses) < self.best_tried_rate < max(self.losses)

    @property
    def best_rate(self) -> float:
        """The minimum of the parabola in log(learning rate) through the best run and its neighbours, if it has two."""
        if not self.is_bracketed:
            return self.best_tried_rate
        rates = sorted(self.losses)
        best = rates.index(self.best_tried_rate)
        nearest = rates[best - 1 : best + 2]
        curvature, slope, _ = np.polyfit(np.log(nearest), [self.losses[rate] for rate in nearest], 2)
        return math.exp(-slope / (2 * curvature))


@dataclass(frozen=True)
class LossLaw:
    """loss = E + A / N^alpha + B / D^beta, as in Hoffmann and others (2022). No coefficient is negative."""

    floor: float
    size_coefficient: float
    size_exponent: float
    token_coefficient: float
    token_exponent: float

    @classmethod
    def fit(cls, rungs: Sequence[Rung]) -> "LossLaw":
        """Return the law with the least squared error. Given the exponents, the coefficients are a linear problem."""
        from scipy.optimize import minimize, nnls

        parameters = np.array([rung.parameters for rung in rungs], float)
        tokens = np.array([rung.tokens for rung in rungs])
        losses = np.array([rung.lowest_loss for rung in rungs])

        def solve(exponents: Sequence[float]) -> tuple[list[float], float]:
            alpha, beta = exponents
            terms = np.column_stack([np.ones_like(losses), parameters**-alpha, tokens**-beta])
            scales = terms.max(axis=0)  # The terms differ by many orders of magnitude.
            scaled_coefficients, error = nnls(terms / scales, losses)
            return (scaled_coefficients / scales).tolist(), error

        def error_of(exponents: Sequence[float]) -> float:
            _, error = solve(exponents)
            return error

        grid = itertools.product(np.linspace(*_LOSS_EXPONENT_BOUNDS, 6), repeat=2)
        search = minimize(error_of, min(grid, key=error_of), method="Powell", bounds=[_LOSS_EXPONENT_BOUNDS] * 2)
        alpha, beta = search.x.tolist()
        (floor, size_coefficient, token_coefficient), _ = solve((alpha, beta))
        return cls(floor, size_coefficient, alpha, token_coefficient, beta)

    def __call__(self, parameters: float, tokens: float) -> float:
        """Return the predicted loss at the best learning rate."""
        of_size = self.size_coefficient * math.pow(parameters, -self.size_exponent)
        of_tokens = self.token_coefficient * math.pow(tokens, -self.token_exponent)
        return self.floor + of_size + of_tokens

    def __str__(self) -> str:
        of_size = f"{self.size_coefficient:.3g} / N^{self.size_exponent:.2f}"
        of_tokens = f"{self.token_coefficient:.3g} / D^{self.token_exponent:.2f}"
        return f"{self.floor:.3g} + {of_size} + {of_tokens}"


@dataclass(frozen=True)
class RateLaw:
    """best learning rate = C / (N^a D^b). No exponent is negative, so no larger run gets a higher rate by chance."""

    coefficient: float
    size_exponent: float
    token_exponent: float

    @classmethod
    def fit(cls, rungs: Sequence[Rung]) -> "RateLaw":
        """Return the law with the least squared error in log(learning rate)."""
        from scipy.optimize import lsq_linear

        terms = np.array([(1, -math.log(rung.parameters), -math.log(rung.tokens)) for rung in rungs])
        log_rates = np.log([rung.best_rate for rung in rungs])
        solution = lsq_linear(terms, log_rates, bounds=([-np.inf, 0, 0], np.inf), method="bvls")
        log_coefficient, size_exponent, token_exponent = solution.x.tolist()
        return cls(math.exp(log_coefficient), size_exponent, token_exponent)

    def __call__(self, parameters: float, tokens: float) -> float:
        """Return the predicted best learning rate."""
        return self.coefficient * math.pow(parameters, -self.size_exponent) * math.pow(tokens, -self.token_exponent)

    def __str__(self) -> str:
        return f"{self.coefficient:.3g} / (N^{self.size_exponent:.2f} D^{self.token_exponent:.2f})"
