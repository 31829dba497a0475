"""Perishable inventory problems, whose states count the stock of each age, newest first."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import is_concrete
from bellman_jax.models.lean import LeanMDP
from bellman_jax.models.mdp import MDP
from bellman_jax.problems.parameters import as_floats, capped_poisson, log_factorials, log_power, tabulated


def _issue(stock: list[Any], demand: Any, oldest_first: bool) -> list[Any]:
    """The stock of each age that is left after `demand`."""
    left = list(stock)
    for age in sorted(range(len(stock)), reverse=oldest_first):
        left[age], demand = (stock[age] - demand).clip(0), (demand - stock[age]).clip(0)
    return left


def _rounded_gamma(xp: Any, most: int, shape: Any, scale: Any) -> Any:
    """The [..., most + 1] probabilities of a gamma variable, rounded and capped."""
    special = importlib.import_module("scipy.special" if xp is np else "jax.scipy.special")  # Both are slow to import.
    shape, scale = (part[..., None] for part in xp.broadcast_arrays(shape, scale))
    edges = (xp.arange(most, dtype=float) + 0.5).reshape(*[1] * (shape.ndim - 1), most)
    return xp.maximum(-xp.diff(special.gammaincc(shape, edges / scale), prepend=1.0, append=0.0), 0)


def de_moor(
    shelf_life: int = 2,
    lead_time: int = 1,
    issue: str = "fifo",
    discount: ArrayLike = 0.99,
    *,
    max_order: int = 10,
    max_demand: int = 100,
    demand_shape: ArrayLike = 4.0,
    demand_scale: ArrayLike = 1.0,
    order_cost: ArrayLike = 3.0,
    shortage_cost: ArrayLike = 5.0,
    waste_cost: ArrayLike = 7.0,
    holding_cost: ArrayLike = 1.0,
    **options: Any,
) -> MDP | LeanMDP:
    """One perishable product with gamma demand (De Moor, Gijsbrechts and Boute, 2022), from a step function.

    A state is the `lead_time - 1` orders in transit and then the stock of each age, newest first. An action is an
    order, and an event a demand, which is served oldest first ("fifo") or newest first ("lifo"). Rewards are
    negated costs for each unit. The float arguments batch and differentiate; `options` go to `MDP.from_function`.
    """
    if issue not in ("fifo", "lifo"):
        raise ValueError(f'issue must be "fifo" or "lifo"; got {issue!r}')
    if shelf_life < 1 or lead_time < 1:
        raise ValueError(f"shelf_life and lead_time must be at least 1; got {shelf_life} and {lead_time}")

    def step(params: Any, state: jax.Array, order: jax.Array, demand: jax.Array) -> tuple[Any, ...]:
        transit, stock = list(state[: lead_time - 1]), list(state[lead_time - 1 :])
        *kept, wasted = _issue(stock, demand, issue == "fifo")
        units = (order, jnp.maximum(demand - sum(stock), 0), wasted, sum(kept, 0 * order))
        costs = jnp.broadcast_arrays(*params["costs"])
        cost = sum(price.astype(float) * count.astype(float) for price, count in zip(costs, units, strict=True))
        return (order, *transit, *kept), params["demand"][..., demand], -cost

    params = {
        "demand": tabulated(_rounded_gamma, max_demand, demand_shape, demand_scale),
        "costs": [as_floats(cost) for cost in (order_cost, shortage_cost, waste_cost, holding_cost)],
    }
    states = (max_order + 1,) * (lead_time - 1 + shelf_life)
    return MDP.from_function(step, states, max_order + 1, max_demand + 1, discount, params, **options)


def hendrix(
    shelf_life: int = 2,
    mean_demands: ArrayLike = (5.0, 5.0),
    max_orders: tuple[int, int] = (10, 10),
    discount: ArrayLike = 1.0,
    *,
    substitution: ArrayLike = 0.5,
    prices: ArrayLike = (1.0, 1.0),
    unit_costs: ArrayLike = (0.5, 0.5),
    max_demand: int = 100,
    **options: Any,
) -> MDP | LeanMDP:
    """Two perishable products (Hendrix et al., 2019), from an expectation operator. Solve it with `solve_average`.

    A state is A's stock of each age, newest first, and then B's. An action is the two orders, which arrive next
    day. Demands are Poisson and served oldest first. Each unserved customer of B asks for A with probability
    `substitution`. The float arguments differentiate; `options` go to `MDP.from_operator`.
    """
    if shelf_life < 1 or max_demand < shelf_life * max(max_orders):
        raise ValueError("shelf_life must be at least 1, and max_demand at least the largest stock of a product")
    _check_market(mean_demands, substitution, prices, max_orders)
    sizes = tuple(order + 1 for order in max_orders)
    ages = shelf_life - 1

    def reward(params: Any, state: jax.Array, orders: jax.Array) -> jax.Array:
        revenue = params["revenue"][state[:shelf_life].sum(), state[shelf_life:].sum()]
        return revenue - (params["costs"] * orders.astype(float)).sum()

    def expect(params: Any, value: jax.Array, block: jax.Array) -> jax.Array:
        """For the states that share A's stock of all but the oldest age.

        Tomorrow's state is the orders and what is left, and what is left does not depend on the orders.
        """
        by_left = value.reshape(sizes[0], sizes[0] ** ages, sizes[1], sizes[1] ** ages)
        ahead = by_left[:, params["path"][block]]  # [A's order, units taken from this stock, B's order, B's left]
        while_b_lasts = jnp.einsum("ot,atbl->olab", params["taken"][0], ahead)
        once_b_is_out = jnp.einsum("kot,atb->okab", params["taken"][1:], ahead[..., 0])
        cases = jnp.concatenate([while_b_lasts, once_b_is_out], 1)
        return jnp.einsum("sc,ocab->osab", params["case"], cases)

    params = tabulated(_hendrix_tables, (shelf_life, *max_orders, max_demand), mean_demands, substitution, prices)
    params["costs"] = as_floats(unit_costs)
    states = (sizes[0],) * shelf_life + (sizes[1],) * shelf_life
    return MDP.from_operator(expect, reward, states, sizes, discount, params, blocks=sizes[0] ** ages, **options)


def _check_market(mean_demands: ArrayLike, substitution: ArrayLike, prices: ArrayLike, max_orders: Any) -> None:
    for name, given in {"mean_demands": mean_demands, "prices": prices, "max_orders": max_orders}.items():
        if (shape := as_floats(given).shape) != (2,):
            raise ValueError(f"{name} must hold one number for each of the two products; its shape is {shape}")
    if is_concrete(mean_demands) and not (as_floats(mean_demands) >= 0).all():
        raise ValueError(f"mean_demands must be at least 0; got {mean_demands}")
    if (share := as_floats(substitution)).ndim or (is_concrete(share) and not 0 <= share <= 1):
        raise ValueError(f"substitution must be one number from 0 to 1; got {substitution}. For a batch, use jax.vmap")


def _left_after(ages: int, size: int, dropped: int, demands: int) -> np.ndarray:
    """For each stock of `ages` and each demand, the index of what is left, without its `dropped` oldest ages."""
    stock = list(np.indices((size,) * ages, np.int32).reshape(ages, size**ages, 1))
    left = _issue(stock, np.arange(demands, dtype=np.int32), True)[: ages - dropped]
    return functools.reduce(lambda index, part: index * size + part, left, np.zeros((size**ages, demands), np.int32))


def _demands(xp: Any, most: int, stock_b: np.ndarray, means: Any, substitution: Any) -> tuple[Any, Any]:
    """The chances of B's demand, and of [case, A's demand], times the case's probability if B runs out.

    Each product's own demand is capped at `most`, so with those who switch, A's ends at twice that.
    """
    count, log_factorial = np.arange(most + 1), log_factorials(most)
    of_a, of_b = (capped_poisson(xp, mean, most) for mean in (means[0], means[1]))
    unserved, switching = count[:, None], count[None]
    staying = np.maximum(unserved - switching, 0)
    ways = log_factorial[unserved] - log_factorial[switching] - log_factorial[staying]
    binomial = xp.exp(ways + log_power(xp, substitution, switching) + log_power(xp, 1 - substitution, staying))
    asked = stock_b[:, None] + count  # [B's stock, B's unserved customers]
    of_unserved = xp.where((count > 0) & (asked <= most), of_b[np.minimum(asked, most)], 0)
    switched = of_unserved @ xp.where(switching <= unserved, binomial, 0)
    own = np.arange(2 * most + 1) - count[:, None]
    shifted = xp.where((own >= 0) & (own <= most), of_a[own.clip(0, most)], 0)  # [customers who switch, A's demand]
    return of_b, xp.concatenate([shifted[:1], switched @ shifted])


def _hendrix_tables(xp: Any, sizes: tuple[int, ...], means: Any, substitution: Any, prices: Any) -> dict[str, Any]:
    """What the operator and the rewards look up. Case 0 is that B lasts, and case 1 + k that its k units run out."""
    life, order_a, order_b, most = sizes
    count, every = np.arange(most + 1), np.arange(2 * most + 1)
    stock_a, stock_b = np.arange(life * order_a + 1), np.arange(life * order_b + 1)
    of_b, demand = _demands(xp, most, stock_b, means, substitution)

    kept = (life - 1) * order_a
    taken = np.clip(every - np.arange(order_a + 1)[:, None], 0, kept)
    lasts = xp.where(count <= stock_b[:, None], of_b[None], 0)  # [B's stock, B's demand]
    total = np.indices((order_b + 1,) * life).sum(0).ravel()
    place = np.arange(len(total))[:, None], _left_after(life, order_b + 1, 1, most + 1)
    by_left = xp.zeros((len(total), (order_b + 1) ** (life - 1)))
    if xp is np:
        np.add.at(by_left, place, lasts[total])
    else:
        by_left = by_left.at[place].add(lasts[total])

    sold_a = demand @ np.minimum.outer(every, stock_a, dtype=float)
    sold_a = lasts.sum(1)[:, None] * sold_a[:1] + sold_a[1:]
    sold_b = of_b @ np.minimum.outer(count, stock_b, dtype=float)
    return {
        "path": _left_after(life - 1, order_a + 1, 0, kept + 1),
        "taken": xp.einsum("cd,odt->cot", demand, np.eye(kept + 1)[taken]),
        "case": xp.concatenate([by_left, np.eye(len(stock_b))[total]], 1),
        "revenue": (prices[0] * sold_a + prices[1] * sold_b[:, None]).T,
    }
