"""Saves where a solve stands, with Orbax, and finds it again.

A checkpoint is a folder named `bellman-jax-v<version>-<digest>-<number>`. Orbax writes it under another name and
then renames it, and only after that are older ones removed. Nothing with any other name is ever touched.
"""

import os
import re
import shutil
import time
import warnings
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from bellman_jax.core.processes import failing_together, from_first_process, spans_processes, to_host
from bellman_jax.solvers.iteration.job import Job
from bellman_jax.solvers.staged.fingerprint import digest, probe, probes_agree

Tree = TypeVar("Tree")

# Counts changes to what is saved, and to the digest.
VERSION = 1
_NAME = re.compile(r"bellman-jax-v(?P<version>\d+)-(?P<digest>[0-9a-f]+)-(?P<number>\d+)(?P<draft>\.orbax-\S+)?")
# Saving takes at most this share of the time.
_SHARE_OF_TIME = 0.05


class Checkpoints:
    """One job's checkpoints in a folder. Of several processes, only the first needs that folder."""

    def __init__(self, folder: str | os.PathLike[str], job: Job) -> None:
        self._folder, self._is_shared = Path(folder).expanduser().absolute(), spans_processes(job)
        self._is_writer = not self._is_shared or jax.process_index() == 0
        self._due = 0.0
        with failing_together(self._is_shared):
            self._orbax: Any = _checkpointer() if self._is_writer else None
        self._digest, self._probe = digest(job), probe(job)

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed since the last save."""
        return time.monotonic() >= self._due

    def restore(self, blank: Tree) -> Tree:
        """The newest checkpoint, laid out like `blank`, or else `blank`."""
        leaves, structure = jax.tree.flatten(blank)
        arrays = [np.zeros(leaf.shape, leaf.dtype) for leaf in leaves]
        with failing_together(self._is_shared):
            if self._is_writer:
                arrays = self._read(arrays)
        if self._is_shared:
            arrays = from_first_process(arrays)
        placed = [
            jax.make_array_from_callback(leaf.shape, leaf.sharding, array.__getitem__)
            if leaf.committed
            else jax.device_put(array)
            for array, leaf in zip(arrays, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, placed)

    def _read(self, blank: list[np.ndarray]) -> list[np.ndarray]:
        self._folder.mkdir(parents=True, exist_ok=True)
        finished = [name for name in self._names() if not name["draft"]]
        for name in finished:
            if int(name["version"]) != VERSION:
                raise self._refusal(f"in format {name['version']}, and this release reads format {VERSION}")
            if name["digest"] != self._digest:
                raise self._refusal("of another model, policy, temperature, method or dtype")
        if not finished:
            return blank
        path = self._folder / finished[-1][0]
        try:
            saved = self._orbax.restore(path, item={"probe": self._probe, "state": blank})
        except Exception as error:  # Orbax and its storage have no common type of error.
            raise self._refusal(f"that cannot be read, {path.name}") from error
        if not probes_agree(saved["probe"], self._probe):
            raise self._refusal("of another model, whose functions give other rewards or transitions")
        return [np.asarray(array) for array in saved["state"]]

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self._folder} holds a checkpoint {cause}; pass another folder, or delete that checkpoint")

    def save(self, state: Any) -> None:
        """Adds a checkpoint, and then removes this job's older ones."""
        started, arrays = time.monotonic(), [to_host(leaf) for leaf in jax.tree.leaves(state)]
        with failing_together(self._is_shared):
            if self._is_writer:
                older = [name for name in self._names() if name["digest"] == self._digest]
                number = int(older[-1]["number"]) + 1 if older else 1
                path = self._folder / f"bellman-jax-v{VERSION}-{self._digest}-{number}"
                self._orbax.save(path, {"probe": self._probe, "state": arrays})
                for name in older:
                    shutil.rmtree(self._folder / name[0])
        self._due = started + (time.monotonic() - started) / _SHARE_OF_TIME

    def _names(self) -> list[re.Match[str]]:
        """The names of the folder's checkpoints and drafts, oldest first."""
        names = filter(None, map(_NAME.fullmatch, os.listdir(self._folder)))
        return sorted(names, key=lambda name: int(name["number"]))


def _checkpointer() -> Any:
    """One that works in this process alone."""
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Its own, about JAX's names.
            import orbax.checkpoint as ocp
    except ImportError as error:
        raise ImportError('checkpoint= needs Orbax: pip install "bellman-jax[checkpoint]"') from error
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)
