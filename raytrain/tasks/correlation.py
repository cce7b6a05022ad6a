"""How closely a model's numbers follow the right ones."""

import numpy as np
from numpy.typing import NDArray


def correlations(gold: NDArray[np.float64], found: NDArray[np.float64]) -> dict[str, float]:
    return {"pearson": _correlation(gold, found), "spearman": _correlation(_ranks(gold), _ranks(found))}


def _correlation(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """The correlation is 0 where either side is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, places, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - sizes / 2)[places]
