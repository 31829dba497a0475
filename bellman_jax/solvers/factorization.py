"""The last resort for a large sparse chain: SciPy's SuperLU on the host, in float64."""

import functools
from typing import Any

import numpy as np

# A chain counts as thin, like a line or a plane, up to this squared bandwidth per state.
_THIN = 50


def solve_on_host(*arguments: Any, transposed: bool = False) -> np.ndarray:
    """Solves a `System`, given as its flat entries and scalars, if the first argument is true."""
    import scipy.sparse  # Slow to import, and most models never get here.

    is_needed, state, next_state, probability, discount, complement, pin, rhs = map(np.asarray, arguments)
    if not is_needed or not (np.isfinite(probability).all() and np.isfinite(rhs).all()):
        return np.zeros_like(rhs)
    moves = (probability > 0) & (state != next_state)
    flow = scipy.sparse.csc_array(
        (float(discount) * probability[moves].astype(np.float64), (state[moves], next_state[moves])),
        shape=2 * rhs.shape,
    )
    # Without ends the diagonal follows from the rest of its row, so rounding in a row's sum does no harm.
    lost = 0 if pin else np.maximum(1 - np.bincount(state, probability, len(rhs)), 0)
    diagonal = float(complement) + flow.sum(axis=1) + float(discount) * lost
    matrix, exact_rhs = scipy.sparse.diags_array(diagonal) - flow, rhs.astype(np.float64)
    if transposed and pin:
        exact_rhs[0] = float(complement) * exact_rhs.sum() - exact_rhs[1:].sum()
    x = _solve(scipy.sparse.csc_array(matrix.T if transposed else matrix), exact_rhs)
    with np.errstate(over="ignore"):
        return ((x - x[0]) + float(complement) * x[0] if pin and not transposed else x).astype(rhs.dtype)


solve_transposed_on_host = functools.partial(solve_on_host, transposed=True)


def _solve(matrix: Any, rhs: np.ndarray) -> np.ndarray:
    from scipy.sparse import csgraph, linalg

    position = np.argsort(csgraph.reverse_cuthill_mckee(matrix))
    rows, columns = matrix.nonzero()
    bandwidth = int(np.abs(position[rows] - position[columns]).max())
    # The matrix is diagonally dominant, so it needs no pivoting.
    if bandwidth**2 > _THIN * len(rhs):
        # Full factors might be dense. Try incomplete ones first.
        factors = linalg.spilu(matrix, drop_tol=1e-5, fill_factor=15, diag_pivot_thresh=0)
        preconditioner = linalg.LinearOperator(matrix.shape, factors.solve, dtype=np.float64)
        x, failed = linalg.gmres(matrix, rhs, factors.solve(rhs), rtol=1e-7, restart=30, maxiter=5, M=preconditioner)
        if not failed:
            return x
    return linalg.splu(matrix, diag_pivot_thresh=0, relax=1, panel_size=2).solve(rhs)
