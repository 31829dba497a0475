"""The one scan that every learner runs on: it steps, records at an interval, and can be continued."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.inputs import ArrayLike, as_array, batch_axes, to_device
from bellman_jax.core.lookup import is_tuned, tuned_for_cpu
from bellman_jax.core.pytrees import Batch, array, pytree, static
from bellman_jax.learn.engine.execution import execute
from bellman_jax.learn.engine.native import repeated
from bellman_jax.learn.engine.noise import Noise, key_words, stream_key
from bellman_jax.learn.engine.packing import Function, Packed, as_function, pack
from bellman_jax.learn.engine.settings import MOST_STEPS, Rate, parts_of, size
from bellman_jax.learn.runs import Curves, Run, State
from bellman_jax.models.member import Faults

# A CPU takes this many members at a time, or as many as fit in so many bytes.
_LANES = 32
_BYTES_IN_LANES = 1 << 27
_LARGE_FOOTPRINT = 1 << 20
_LARGE_CARRY = 1 << 16


class RunOptions(TypedDict, total=False):
    """The keyword options of every learner.

    Attributes:
        record_every: record `curves` after every so many steps, and at the end.
        reference: the true `q` [..., S, A], or `value` [..., S] for prediction. It gives `curves.error`.
        measure: a function of one member's run so far, such as `lambda run: run.q[0]`. It gives `curves.measure`.
        state: the `state` of a run to go on from. With the same key, the result is that of one long run.
    """

    record_every: int | None
    reference: ArrayLike
    measure: Callable[[Any], Any] | None
    state: State | None


class Process(abc.ABC):
    """What the driver runs: a pytree from `core.pytrees`, whose methods are for one member.

    Its carry is a pair. The first part lasts, and is kept for a run that goes on. The second is a
    tally of this call alone.
    """

    dtype: np.dtype
    # The axes of the answer that `reference` is compared with, by name, or None if there is no such table.
    estimate_axes: dict[str, int] | None
    # About how many entries the carry has, or None for a large step that gains nothing from company.
    footprint: int | None

    @abc.abstractmethod
    def begin(self, noise: Noise) -> Any:
        """The lasting carry before the first step."""

    @abc.abstractmethod
    def step(self, carry: Any, tally: Any, noise: Noise) -> tuple[Any, Any]:
        """Both carries after step `noise.time`."""

    @abc.abstractmethod
    def answer(self, carry: Any) -> Run:
        """What has been learned so far."""

    def prepared(self) -> "Process":
        """The process once all that a member works out before its first step is known."""
        return self

    def blank_tally(self, is_recorded: bool) -> Any:
        """The tally before the first step."""
        return None

    def record(self, carry: Any, tally: Any, steps: int) -> tuple[dict[str, jax.Array], Any]:
        """The process's own fields of `Curves` for the last so many `steps`, and the tally to go on with."""
        return {}, tally

    def finish(self, run: Run, tally: Any) -> tuple[Run, Faults]:
        """The run with what the tally adds to it, and the faults."""
        return run, {}


@pytree
class _Job:
    key: jax.Array = array(rank=1)
    process: Process
    state: State | None
    reference: Packed | None
    measure: Function | None
    steps: int = static()
    record_every: int | None = static()

    @property
    def entries(self) -> int:
        """The work of one member, for the schedule. A step costs as much as a dozen entries of a sweep."""
        return 12 * self.steps + (self.process.footprint or _LARGE_FOOTPRINT)

    @property
    def workspace(self) -> int:
        """The bytes of a member's carry, and of the inputs that it shares with no other."""
        batch = Batch(self)
        pairs = zip(batch.leaves, batch.leaf_shapes, strict=True)
        own = sum(leaf.size // math.prod(shape) for leaf, shape in pairs if math.prod(shape) > 1)
        return self.process.dtype.itemsize * (own + (self.process.footprint or _LARGE_FOOTPRINT))

    @property
    def lanes(self) -> int:
        return 1 if self.process.footprint is None else min(_LANES, max(1, _BYTES_IN_LANES // self.workspace))

    def compute(self) -> tuple[Run, Faults]:
        process, key = self.process.prepared(), stream_key(self.key)
        start, carry = jnp.int32(0), process.begin(Noise(key, jnp.int32(-1)))
        faults = {}
        if self.state is not None:
            start, carry = self.state.step, _resumed(self.state, carry)
            faults["state comes from a run that failed"] = start < 0
            faults[f"a run can take at most {MOST_STEPS} steps in all"] = start > MOST_STEPS - self.steps
        for rate in parts_of(process, Rate):
            faults |= rate.faults(start, start + (self.steps - 1))

        # A step that passes over large tables is better left to XLA, which spreads it over the cores.
        is_large = process.footprint is None and sum(leaf.size for leaf in jax.tree.leaves(carry)) > _LARGE_CARRY

        def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            time, carry, tally = loop
            return time + 1, *process.step(carry, tally, Noise(key, time))

        def stretch(loop: tuple[Any, ...], steps: int) -> tuple[tuple[Any, ...], Any]:
            with tuned_for_cpu(is_tuned() and not is_large):
                time, carry, tally = repeated(step, loop, steps)
            if self.record_every is None:
                return (time, carry, tally), None
            fields, tally = process.record(carry, tally, steps)
            return (time, carry, tally), Curves(time, **fields, **self._observed(process.answer(carry)))

        every = min(self.record_every or self.steps, self.steps)
        loop = (start, carry, process.blank_tally(self.record_every is not None))
        loop, curves = lax.scan(lambda loop, _: stretch(loop, every), loop, length=self.steps // every)
        if self.steps % every:
            loop, last = stretch(loop, self.steps % every)
            curves = jax.tree.map(lambda earlier, last: jnp.concatenate([earlier, last[None]]), curves, last)
        time, carry, tally = loop
        run = dataclasses.replace(process.answer(carry), curves=curves, state=State(time, pack(carry)))
        run, own_faults = process.finish(run, tally)
        return run, faults | own_faults

    def _observed(self, run: Any) -> dict[str, Any]:
        fields = {}
        if self.measure is not None:
            fields["measure"] = jax.tree.map(jnp.asarray, self.measure(run))
        if self.reference is not None:
            reference = self.reference.unpack()
            estimate = run.q if reference.ndim == 2 else run.value
            # A forbidden action holds an infinity in either table. Only a forbidden estimate is left out.
            is_skipped = jnp.isinf(estimate) if reference.ndim == 2 else False
            fields["error"] = jnp.where(is_skipped, 0, jnp.abs(estimate - reference)).max()
        return fields


def _resumed(state: State, fresh: Any) -> Any:
    """The carry in `state`, once it is known to be of the same kind as a `fresh` one."""
    saved, expected = state.carry, pack(fresh)
    dtypes = [[leaf.dtype for leaf in packed.leaves] for packed in (saved, expected)]
    if (saved.structure, saved.shapes, dtypes[0]) != (expected.structure, expected.shapes, dtypes[1]):
        raise ValueError(
            "state does not fit this call: it must come from the same learner, on a model of the same size and "
            "dtype, and with rates that go by visits in both calls or in neither"
        )
    return saved.unpack()


def drive(key: ArrayLike, process: Process, steps: int, options: Mapping[str, Any]) -> Any:
    """Runs `process` for so many `steps` on each member. `options` are `RunOptions`."""
    steps = size("steps", steps)
    every, reference, measure, state = map(options.get, ("record_every", "reference", "measure", "state"))
    if every is not None:
        every = size("record_every", every)
    elif reference is not None or measure is not None:
        every = steps
    if reference is not None:
        if (axes := process.estimate_axes) is None:
            raise TypeError("reference= needs numbered states; use measure= instead")
        reference = as_array("reference", reference)
        reference = pack(to_device(reference, process.dtype), len(batch_axes("reference", reference, **axes)))
    if state is not None and not isinstance(state, State):
        raise TypeError(f"state must be the .state of an earlier run; got {type(state).__name__}")
    measure = None if measure is None else as_function("measure", measure)
    return execute(_Job(key_words(key), process, state, reference, measure, steps, every))
