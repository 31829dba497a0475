"""How far apart the answers of programs are that draw different random numbers."""

import numpy as np
import scipy.stats


def surprise(answer: np.ndarray, reference: np.ndarray) -> float:
    """-log10 of the least p-value of paired t-tests on the members' mean, spread and number of entries tried."""
    changes = [summary(answer, axis=1) - summary(reference, axis=1) for summary in (np.mean, np.std, np.count_nonzero)]
    values = [scipy.stats.ttest_1samp(change, 0).pvalue if np.ptp(change) else 1.0 for change in changes]
    return float(np.log10(1 / np.maximum(np.min(values), 1e-300)))


def not_finite(answer: np.ndarray, reference: np.ndarray) -> float:
    """For programs that learn different things: only how many entries of the answer are not finite."""
    return float(np.count_nonzero(~np.isfinite(answer)))
