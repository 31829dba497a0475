"""Factorises a large sparse chain on the host, in float64: as a band if it nearly is one, and else by SuperLU."""

import functools
from typing import Any

import numpy as np

from bellman_jax.models.chains import MOST_HUBS

# A chain counts as thin, like a line or a plane, up to this squared bandwidth per state.
_THIN = 50
_HUB = 64
# The farthest move, round a ring if need be, of a chain that counts as a band.
BAND = 16


def solve_on_host(*arguments: Any, transposed: bool = False) -> np.ndarray:
    """Solves a `System`, given as its flat entries and scalars, if the first argument is true."""
    is_needed, state, next_state, probability, discount, complement, pin, rhs = map(np.asarray, arguments)
    if not is_needed or not (np.isfinite(probability).all() and np.isfinite(rhs).all()):
        return np.zeros_like(rhs)
    # Without ends the diagonal follows from the rest of its row, so rounding in a row's sum does no harm.
    lost = 0 if pin else np.maximum(1 - np.bincount(state, probability, len(rhs)), 0)
    moves = (probability > 0) & (state != next_state)
    state, next_state, flow = state[moves], next_state[moves], probability[moves] * np.float64(discount)
    diagonal = float(complement) + np.bincount(state, flow, len(rhs)) + float(discount) * lost
    exact_rhs = rhs.astype(np.float64)
    if transposed and pin:
        exact_rhs[0] = float(complement) * exact_rhs.sum() - exact_rhs[1:].sum()
    x = _solve(*((next_state, state) if transposed else (state, next_state)), flow, diagonal, exact_rhs)
    with np.errstate(over="ignore"):
        return ((x - x[0]) + float(complement) * x[0] if pin and not transposed else x).astype(rhs.dtype)


solve_transposed_on_host = functools.partial(solve_on_host, transposed=True)


def _solve(
    rows: np.ndarray, columns: np.ndarray, flow: np.ndarray, diagonal: np.ndarray, rhs: np.ndarray
) -> np.ndarray:
    """Solves the system of this `diagonal`, less the `flow` at the given entries."""
    if np.abs(rows - columns).max(initial=0) <= 2 * BAND:
        return _solve_band(rows, columns, flow, diagonal, rhs)
    # Taking states from both ends in turn makes a band of a ring.
    size = len(rhs)
    position = np.minimum(2 * np.arange(size), 2 * (size - np.arange(size)) - 1)
    if np.abs((folded := position[rows]) - position[columns]).max() <= 2 * BAND + 1:
        order = np.empty_like(position)
        order[position] = np.arange(size)
        return _solve_band(folded, position[columns], flow, diagonal[order], rhs[order])[position]
    for is_transposed, (start, end) in enumerate([(rows, columns), (columns, rows)]):
        if len(hubs := np.flatnonzero(np.bincount(end[np.abs(start - end) > 2 * BAND]))) <= MOST_HUBS:
            return _solve_with_hubs(rows, columns, flow, diagonal, rhs, hubs, bool(is_transposed))
    import scipy.sparse  # Slow to import, and most models never get here.

    matrix = scipy.sparse.diags_array(diagonal) - scipy.sparse.csc_array((flow, (rows, columns)), shape=(size, size))
    return _solve_sparse(scipy.sparse.csc_array(matrix), rhs)


def _solve_with_hubs(
    rows: np.ndarray,
    columns: np.ndarray,
    flow: np.ndarray,
    diagonal: np.ndarray,
    rhs: np.ndarray,
    hubs: np.ndarray,
    are_rows: bool,
) -> np.ndarray:
    """Solves a band with a few full columns, or rows, by Woodbury's identity."""
    from scipy.linalg import lapack

    size, (start, end) = len(rhs), (columns, rows) if are_rows else (rows, columns)
    number = np.full(size, -1)
    number[hubs] = np.arange(len(hubs))
    is_near = (hub := number[end]) < 0
    far = np.flatnonzero(~is_near)
    inflow = np.bincount(hub[far] * size + start[far], flow[far], len(hubs) * size).reshape(-1, size)
    units = np.zeros_like(inflow)
    units[number[hubs], hubs] = 1
    left, right = (units, inflow) if are_rows else (inflow, units)  # The band lacks `-left.T @ right`.
    solved = _solve_band(rows[is_near], columns[is_near], flow[is_near], diagonal, np.vstack([rhs, left]).T)
    seen = right @ solved
    return solved[:, 0] + solved[:, 1:] @ lapack.dgesv(np.eye(len(hubs)) - seen[:, 1:], seen[:, 0])[2]


def _solve_band(
    rows: np.ndarray, columns: np.ndarray, flow: np.ndarray, diagonal: np.ndarray, rhs: np.ndarray
) -> np.ndarray:
    from scipy.linalg import lapack

    offset = rows - columns
    below, above = max(int(offset.max(initial=0)), 1), max(-int(offset.min(initial=0)), 1)
    height = 2 * below + above + 1  # LAPACK's layout, with room for the fill of its pivoting.
    flat = np.bincount(columns.astype(np.intp) * height + (offset + (below + above)), -flow, height * len(rhs))
    band = flat.astype(np.float64, copy=False).reshape(-1, height).T
    band[below + above] = diagonal
    if below == above == 1:
        return lapack.dgtsv(band[3, :-1], diagonal, band[1, 1:], rhs)[3]
    return lapack.dgbsv(below, above, band, rhs, overwrite_ab=True)[2]


def _solve_sparse(matrix: Any, rhs: np.ndarray) -> np.ndarray:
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
    # Minimum degree suits a grid, but takes quadratic time if many states lead to one.
    has_hub = max(np.bincount(rows).max(), np.bincount(columns).max()) > _HUB
    ordering = {} if has_hub else {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
    return linalg.splu(matrix, diag_pivot_thresh=0, relax=1, panel_size=2, **ordering).solve(rhs)
