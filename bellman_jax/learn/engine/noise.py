"""Random numbers that depend only on a run's key and step, so that a batch or a pause changes none of them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.lookup import apart, barrier, top
from bellman_jax.core.loops import while_loop
from bellman_jax.core.pytrees import Shape

Words = tuple[jax.Array, jax.Array]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_GOLDEN = np.uint32(0x9E3779B9)
# Keeps a run's stream apart from what `jax.random` draws with the same key.
_OWN_STREAM = np.uint32(0xBE11_3A11)
_SINGLE = np.dtype(np.float32)


@jax.jit
def threefry(key: Words, counter: Words) -> Words:
    """Threefry-2x32 (Salmon et al. 2011), JAX's own generator. Written out, it fuses with a step; JAX's is a loop."""
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    left, right = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = ((right << np.uint32(rotation)) | (right >> np.uint32(32 - rotation))) ^ left
        left, right = left + schedule[group % 3], right + (schedule[(group + 1) % 3] + np.uint32(group))
    return left, right


def key_words(key: ArrayLike) -> jax.Array:
    """The [..., W] data of JAX keys, old or new style, or of one integer seed."""
    dtype = getattr(key, "dtype", np.dtype(type(key)))
    if jnp.issubdtype(dtype, jnp.integer) and np.ndim(key) == 0:
        key = jax.random.key(key)
    elif not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == np.uint32 and key.shape[-1] in (2, 4))):
        raise TypeError(
            f"key must be a JAX key, an array of them such as jax.random.split gives, or one integer seed; "
            f"got {type(key).__name__}"
        )
    if 0 in np.shape(key):
        raise ValueError(f"key has an empty axis: its shape is {key.shape}")
    return jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jnp.asarray(key)


def stream_key(words: jax.Array) -> Words:
    """The key of one run's stream, from its [W] key data."""
    key = (jnp.asarray(_OWN_STREAM), jnp.asarray(_OWN_STREAM))
    for start in range(0, len(words), 2):
        key = threefry(key, (words[start], words[start + 1]))
    return key


def _unit(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    return (((bits >> np.uint32(9)).astype(np.int32).astype(np.float32) + 0.5) * 2.0**-23).astype(dtype)


def _normal(bits: jax.Array) -> jax.Array:
    return math.sqrt(2) * apart(lax.erf_inv, 2 * _unit(bits, _SINGLE) - 1)


class Noise:
    """The random numbers of step `time`. Each request, as it is traced, takes the next place in the stream."""

    def __init__(self, key: Words, time: jax.Array) -> None:
        self.time = time
        self._key, self._taken = key, 0
        self._spare: list[jax.Array] = []

    @staticmethod
    def blank() -> "Noise":
        """For draws of which only the shapes matter."""
        return Noise((jnp.uint32(0), jnp.uint32(0)), jnp.int32(0))

    def _pairs(self, shape: Shape) -> Words:
        count = math.prod(shape)
        place = np.uint32(self._taken) + (lax.iota(np.uint32, count).reshape(shape) if shape else np.uint32(0))
        self._taken += count
        return threefry(self._key, (self.time.astype(np.uint32), place))

    def bits(self, shape: Shape = ()) -> jax.Array:
        """Words of 32 bits."""
        if shape:
            return barrier(self._pairs((math.prod(shape),))[0]).reshape(shape)
        if not self._spare:
            self._spare = [barrier(word) for word in self._pairs(())]
        return self._spare.pop()

    def coin(self, probability: jax.Array) -> jax.Array:
        """True with that `probability`.

        A coin uses little of its word. Times the golden ratio, the words that give either side are
        still spread evenly, so that product serves as the next word.
        """
        word = self.bits()
        self._spare.append(word * _GOLDEN)
        return _unit(word, probability.dtype) < probability

    def uniform(self, dtype: np.dtype, shape: Shape = ()) -> jax.Array:
        """Uniform draws from the open interval (0, 1), the same in either dtype."""
        return _unit(self.bits(shape), dtype)

    def normal(self, dtype: np.dtype, shape: Shape = ()) -> jax.Array:
        """Standard normal draws."""
        return _normal(self.bits(shape)).astype(dtype)

    def gamma(self, concentration: jax.Array) -> jax.Array:
        """Gamma draws for a `concentration` of at least 1, by Marsaglia and Tsang's rejection method."""
        key, mode = self._pairs(()), concentration.astype(_SINGLE).ravel() - 1 / 3  # A draw has no more digits.
        spread = lax.rsqrt(9 * mode)

        def retry(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            attempt, drawn = carry
            words = Noise(key, attempt)._pairs(mode.shape)
            normal = _normal(words[0])
            root = spread * normal
            # 1 - v + log v for v = (1 + root)**3, in a form that survives a large concentration.
            excess = 3 * (apart(jnp.log1p, root) - root) - root * root * (3 + root)
            is_accepted = apart(jnp.log, _unit(words[1], _SINGLE)) < normal * normal / 2 + mode * excess
            return attempt + 1, jnp.where((drawn < 0) & is_accepted, mode * (1 + root) ** 3, drawn)

        pending = jnp.where(concentration.ravel() >= 1, -jnp.ones_like(mode), jnp.nan)
        drawn = while_loop(lambda carry: top(carry[1] < 0), retry, (jnp.int32(0), pending))[1]
        return drawn.reshape(concentration.shape).astype(concentration.dtype)

    def key(self) -> jax.Array:
        """A JAX key, for a user's function."""
        return jax.random.wrap_key_data(jnp.stack(self._pairs(())), impl="threefry2x32")
