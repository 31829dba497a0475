"""`load` and `save`, which choose a format by the file's suffix."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellman_jax.core.inputs import ArrayLike, float_dtype
from bellman_jax.core.pytrees import is_concrete
from bellman_jax.files.atomic import replacing
from bellman_jax.files.faults import in_file, quoted
from bellman_jax.files.npz.archive import Archive, write_archive
from bellman_jax.files.npz.models import read_model, store_model
from bellman_jax.files.rows import Request
from bellman_jax.models.game import MarkovGame
from bellman_jax.models.lean import LeanMDP
from bellman_jax.models.mdp import MDP

PathLike = str | os.PathLike[str]

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_TEXT_OPTIONS = ("minimize", "normalize", "encoding")
_OPTIONS = {".npz": (), ".tra": (*_TEXT_OPTIONS, "rewards", "labels")} | dict.fromkeys(
    _SEPARATORS, (*_TEXT_OPTIONS, "names", "decimal")
)


def load(
    path: PathLike,
    discount: ArrayLike = None,
    *,
    dtype: Any = None,
    minimize: bool = False,
    normalize: bool = False,
    encoding: str | None = None,
    names: bool = False,
    decimal: str | None = None,
    rewards: PathLike | Sequence[PathLike] | None = None,
    labels: PathLike | None = None,
) -> Any:
    """The model, game or solution in an .npz file, or the model in a table (.csv, .tsv, .txt) or a .tra file.

    Args:
        path: the file. Its suffix gives the format.
        discount: [...] the model's discount. By default that of an .npz file, and 1 for text, which holds none.
        dtype: float32 or float64. By default that of an .npz file, and for text JAX's default float.
        minimize: the rewards in a text file are costs. A table says so itself with a column `cost`.
        normalize: rescale the probabilities in a text file, which may then be rounded or be counts.
        encoding: that of a text file, if it is not UTF-8.
        names: take a table's states and actions as names exactly as they are spelled, even if they are numbers.
        decimal: a table's decimal mark, "." or ",", where its cells do not show it.
        rewards: files of state or transition rewards for a .tra file, which are added up. By default those
            with its own name, such as model.srew and model.trew beside model.tra.
        labels: the .lab file whose label "init" gives the start of a .tra file. By default that with its own name.

    Raises:
        ValueError: for a bad file, with its line and the cause.
        MemoryError: for a file that is too large for the free memory.
    """
    path = Path(path)
    if (suffix := path.suffix.lower()) not in _OPTIONS:
        raise ValueError(f"{path}: the name must end in one of {', '.join(_OPTIONS)}, which gives the format")
    given = {"minimize": minimize, "normalize": normalize, "encoding": encoding, "names": names, "decimal": decimal}
    for name, value in (given | {"rewards": rewards, "labels": labels}).items():
        if value is not None and value is not False and name not in _OPTIONS[suffix]:
            raise ValueError(f"{name}= does not apply to a {suffix} file")
    if dtype is not None:
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64; got {np.dtype(dtype)}")
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    with in_file(path):
        if suffix == ".npz":
            return _read_npz(Archive(path), discount, dtype)
        # PyArrow is slow to import.
        from bellman_jax.files.explicit.reader import read_explicit
        from bellman_jax.files.tables.reader import read_csv

        discount, dtype = 1.0 if discount is None else discount, float_dtype() if dtype is None else dtype
        request = Request(discount, dtype, bool(minimize), bool(normalize), encoding)
        if suffix != ".tra":
            return read_csv(path, request, decimal, bool(names))
        files = [rewards] if isinstance(rewards, str | os.PathLike) else rewards
        return read_explicit(
            path, request, None if files is None else [*map(Path, files)], None if labels is None else Path(labels)
        )


def _read_npz(archive: Archive, discount: ArrayLike, dtype: np.dtype | None) -> Any:
    if (kind := archive.setting("kind", str)) in ("mdp", "game"):
        return read_model(archive, discount, dtype)
    from bellman_jax.files.npz.solutions import SOLUTION_KINDS, read_solution  # It imports every solver.

    if kind not in SOLUTION_KINDS.values():
        raise ValueError(f"this release does not know the kind {quoted(kind)}; upgrade bellman-jax")
    if discount is not None:
        raise ValueError("the file holds a solution, and a discount applies only to a model")
    return read_solution(archive, dtype)


def load_labels(path: PathLike, mdp: MDP, *, encoding: str | None = None) -> dict[str, np.ndarray]:
    """The [S] flags of each label in PRISM's or Storm's .lab file for `mdp`: targets for `reach_probability`."""
    from bellman_jax.files.explicit.state_files import read_state_labels

    return read_state_labels(Path(path), mdp.num_states, encoding)


def save(path: PathLike, thing: Any) -> None:
    """Writes a model, a batch, a game or a solution. If that fails, a file that was there stays as it was.

    An .npz file keeps everything, and opens in every later release. A table (.csv, .tsv, .txt) keeps the
    transitions and names of a single model, but neither its discount nor its start. A model from functions is
    saved as the table of its events.
    """
    from bellman_jax.files.npz.solutions import SOLUTION_KINDS, store_solution

    is_model = isinstance(thing, MDP | LeanMDP | MarkovGame)
    if not is_model and type(thing) not in SOLUTION_KINDS:
        raise TypeError(f"save(path, thing) takes an MDP, a MarkovGame or a solution; got {type(thing).__name__}")
    if not is_concrete(thing):
        raise TypeError("save needs concrete arrays; call it outside jit, vmap and grad")
    path = Path(path)
    if (suffix := path.suffix.lower()) not in (".npz", *_SEPARATORS):
        raise ValueError(f"{path}: the name must end in one of .npz, {', '.join(_SEPARATORS)}, which gives the format")
    with replacing(path) as stream:
        if suffix == ".npz":
            write_archive(stream, *(store_model(thing) if is_model else store_solution(thing)))
        else:
            from bellman_jax.files.tables.writer import write_csv

            write_csv(stream, thing, _SEPARATORS[suffix])
