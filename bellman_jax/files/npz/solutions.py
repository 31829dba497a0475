"""Solutions as the named arrays of an .npz file. These names are the format: they never change."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np

from bellman_jax.core.inputs import to_device
from bellman_jax.distributional.solutions import CategoricalSolution, QuantileSolution
from bellman_jax.files.npz.archive import Archive
from bellman_jax.files.npz.models import Stored, read_names, stored_names
from bellman_jax.models.faults import FLOAT64_ADVICE
from bellman_jax.models.names import Named
from bellman_jax.solvers.games import GameSolution
from bellman_jax.solvers.solution import FiniteSolution, Solution
from bellman_jax.solvers.undiscounted.average_solution import AverageSolution


class _Array(NamedTuple):
    """An array's name in the file, its axes after the batch, and the field that holds it if that has another name."""

    name: str
    axes: str
    kind: str = "f"
    required: bool = True
    field: str | None = None


def _mixed(axes: str) -> list[_Array]:
    return [_Array(name, axes, required=False, field=f"mixed_{name}") for name in ("policy", "log_policy")]


_CERTIFICATE = [
    _Array("error_bound", ""),
    _Array("tol", ""),
    _Array("converged", "", "b"),
    _Array("iterations", "", "fi"),
]
# In a game, "_" stands for the axes of time and states that it has, and "2" for B if both players move at once.
# In a distribution, "_" stands for the axes of states and actions.
_KINDS: dict[str, tuple[type, list[_Array]]] = {
    "solution": (
        Solution,
        [
            *(
                _Array("value", "S"),
                _Array("advantage", "SA", required=False),
                _Array("action", "S", "i"),
                *_mixed("SA"),
            ),
            _Array("q", "SA", required=False, field="stored_q"),
        ],
    ),
    "finite_solution": (
        FiniteSolution,
        [
            *(_Array("value", "tS"), _Array("action", "TS", "i"), *_mixed("TSA")),
            _Array("advantage", "TSA", required=False, field="kept_advantage"),
        ],
    ),
    "average_solution": (
        AverageSolution,
        [
            _Array("gain", "S"),
            _Array("bias", "S"),
            _Array("advantage", "SA", required=False),
            _Array("action", "S", "i"),
            _mixed("SA")[0],
        ],
    ),
    "game_solution": (
        GameSolution,
        [
            *(_Array("value", "v"), _Array("q", "_A2"), _Array("advantage", "_A2")),
            *(_Array("policy", "_A"), _Array("opponent_policy", "_B")),
            *(_Array("action", "_", "i"), _Array("opponent_action", "_", "i")),
        ],
    ),
    "categorical_solution": (
        CategoricalSolution,
        [
            _Array("probabilities", "_M"),
            _Array("atoms", "M"),
            _Array("projection_error", ""),
            _Array("clipping_error", ""),
        ],
    ),
    "quantile_solution": (QuantileSolution, [_Array("quantiles", "_M"), _Array("projection_error", "")]),
}
SOLUTION_KINDS = {solution_type: kind for kind, (solution_type, _) in _KINDS.items()}


def store_solution(solution: Any) -> Stored:
    """The header and the arrays of any kind of solution."""
    kind = SOLUTION_KINDS[type(solution)]
    arrays = {array.name: getattr(solution, array.field or array.name) for array in _KINDS[kind][1] + _CERTIFICATE}
    header = {"kind": kind} | (
        stored_names(solution) if isinstance(solution, Named) else {"minimize": solution.minimize}
    )
    if isinstance(solution, FiniteSolution):
        header["num_actions"] = solution.num_actions
        with contextlib.suppress(AttributeError):  # The file will have no model from which to find them.
            arrays["advantage"] = solution.advantage
    return header, arrays


def read_solution(archive: Archive, dtype: np.dtype | None) -> Any:
    """The solution in `archive`. If it is rounded to float32, its bound grows by that rounding."""
    solution_type, listed = _KINDS[archive.setting("kind", str)]
    batch, free = archive.shape("converged"), {}
    if solution_type is GameSolution:
        places = ("", "S", "TS")[min(2, max(0, len(archive.shape("action")) - len(batch)))]
        is_at_once = len(archive.shape("q")) > len(archive.shape("policy"))
        free = {"_": places, "v": places.replace("T", "t"), "2": "B" * is_at_once}
    elif not issubclass(solution_type, Named):
        free = {"_": "SA" if len(archive.shape(listed[0].name)) > len(batch) + 2 else "S"}
    fields = {
        field or name: archive.take(
            name, kind, axes.translate(str.maketrans(free)), batch, required=required, shared=name == "atoms"
        )
        for name, axes, kind, required, field in listed + _CERTIFICATE
    }
    archive.finish()
    if (np.abs(fields["iterations"].astype(float)) >= 2**31).any():
        raise ValueError("the array iterations is out of range")

    settings: dict[str, Any] = {}
    if issubclass(solution_type, Named):
        settings = _settings_of_actions(archive, fields, len(batch))
    else:
        settings["minimize"] = archive.setting("minimize", bool)
        if solution_type is CategoricalSolution:
            settings["inner_axes"] = len(free["_"])
    dtype = jax.dtypes.canonicalize_dtype(fields["error_bound"].dtype) if dtype is None else dtype
    return solution_type(**_on_device(fields, dtype), **settings)


def _settings_of_actions(archive: Archive, fields: dict[str, Any], batch_rank: int) -> dict[str, Any]:
    """The names of a solution that has actions, and their number where no array need show it."""
    action, settings = fields["action"], {}
    by_action = [fields.get(name) for name in ("policy", "advantage", "kept_advantage", "mixed_policy")]
    num_actions = next((array.shape[-1] for array in by_action if array is not None), None)
    if "kept_advantage" in fields:
        settings["num_actions"] = archive.setting("num_actions", int)
        if settings["num_actions"] < 1 or num_actions not in (None, settings["num_actions"]):
            raise ValueError("the header's num_actions does not fit the arrays")
        num_actions = settings["num_actions"]
    if action.ndim == batch_rank + 2 and fields["value"].shape[-2] != action.shape[-2] + 1:
        raise ValueError("the array value must have one more time than the array action")
    if num_actions is None:  # The solution of a lean model.
        num_actions = len(archive.setting("action_names", list, required=False) or ()) or 2**31
    if action.size and not -1 <= action.min() <= action.max() < num_actions:
        raise ValueError("the array action is out of range")
    return settings | {"names": read_names(archive, (*(action.shape[-1:] or (1,)), num_actions))}


def _on_device(fields: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    arrays = {name: array for name, array in fields.items() if array is not None}
    if dtype.itemsize < arrays["error_bound"].itemsize:
        arrays |= _widened_certificate(arrays, dtype)
    targets = {"f": dtype, "i": np.int32, "b": bool}
    return fields | {name: to_device(array, targets[array.dtype.kind]) for name, array in arrays.items()}


def _widened_certificate(arrays: dict[str, np.ndarray], dtype: np.dtype) -> dict[str, np.ndarray]:
    """The `error_bound` and `tol` that hold once the arrays are rounded to `dtype`. `converged` stays true to them."""
    limits, batch_rank = np.finfo(dtype), arrays["converged"].ndim

    def largest(name: str) -> np.ndarray:
        array = arrays.get(name, np.zeros(arrays["converged"].shape))
        own_axes = (-1,) if name == "atoms" and name in arrays else tuple(range(batch_rank, array.ndim))
        return np.max(np.abs(array), own_axes, where=np.isfinite(array), initial=0).astype(float)

    # The bound covers q, which is stored, or is the rounded sum of a value and an advantage.
    covered = ("value", "gain", "quantiles", "atoms")
    size = sum(map(largest, covered)) + sum(map(largest, ("q", "stored_q")))
    if "value" in arrays and not arrays.keys() & {"q", "stored_q"}:
        size = size + largest("advantage") + largest("kept_advantage")
    if (
        max(largest(name).max(initial=0) for name in (*covered, "bias", "advantage", "kept_advantage", "q", "stored_q"))
        > limits.max / 2
    ):
        raise ValueError(f"the solution does not fit in {dtype}; {FLOAT64_ADVICE.partition(', then')[0]}")
    eps = float(limits.eps)
    # Moving atoms by d moves a distribution by at most the root of d in Cramér distance.
    rounding = np.sqrt(eps * size) + eps * np.sqrt(2 * size) if "atoms" in arrays else eps * size + float(limits.tiny)
    bound, tol = ((arrays[name] + rounding) * (1 + eps) for name in ("error_bound", "tol"))
    bound, tol = (np.where(np.abs(array) > limits.max, np.inf, array).astype(dtype) for array in (bound, tol))
    return {"error_bound": bound, "tol": np.where(arrays["converged"], tol, np.minimum(tol, arrays["tol"]))}
