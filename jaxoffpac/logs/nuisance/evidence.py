"""Automatic relevance determination: a ridge penalty for each group of features (MacKay, 1992).

The marginal likelihood is raised by the fixed point, in each group, of

    precision = (effective number of coefficients) / (sum of their squares).
"""

import numpy as np

EVIDENCE_STEPS = 6


def next_precisions(
    gram: np.ndarray, moments: np.ndarray, groups: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The coefficients under `penalties`, the prior precisions that they suggest, and how many
    of them the data determine. A penalty is a precision times the noise's variance."""
    inverse = np.linalg.inv(gram + np.diag(penalties))
    coefficients = inverse @ moments
    determined = np.bincount(groups, np.maximum(1 - penalties * np.diag(inverse), 1e-12))
    sizes = np.bincount(groups, coefficients**2) + 1e-200
    return coefficients, (determined / sizes)[groups], float(determined.sum())
