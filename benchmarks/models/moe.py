"""A mixture of experts like Qwen3. "data" divides the experts, and "model" each one's matmuls."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from models.llama import Llama, Weights
from models.tensors import Tensor

UP, DOWN = P("data", None, "model"), P("data", "model")


@dataclasses.dataclass(frozen=True)
class Moe(Llama):
    """The widths are those of Qwen3 30B-A3B."""

    width: int = 2048
    kv_heads: int = 4
    hidden: int = 768
    rope_base: float = 1e6
    normalizes_heads: bool = True
    experts: int = 128
    experts_per_token: int = 8
    capacity_factor: float = 1.25  # a rank takes this multiple of an even share from each peer

    def mlp_weights(self) -> Weights:
        up = Tensor((self.experts, self.width, self.hidden), UP)
        down = Tensor((self.experts, self.hidden, self.width), DOWN)
        router = Tensor((self.width, self.experts), P())
        return {"router": router, "gate": up, "up": up, "down": down}

    def mlp(self, weights: Weights, x: jax.Array) -> jax.Array:
        specs = {"router": P(), "gate": UP, "up": UP, "down": DOWN}
        routed = jax.shard_map(self.routed, in_specs=(specs, P("data")), out_specs=P("data"))
        return routed(weights, x.reshape(-1, self.width)).reshape(x.shape)

    def routed(self, weights: Weights, x: jax.Array) -> jax.Array:
        scores = jnp.dot(x, weights["router"], preferred_element_type=jnp.float32)
        best, chosen = lax.top_k(scores, self.experts_per_token)
        rows = jnp.repeat(lax.pcast(x, "model", to="varying"), self.experts_per_token, axis=0)
        apply = self.apply_on_owners if lax.axis_size("data") > 1 else apply_experts
        y = apply(weights, rows, chosen.ravel()).reshape(*chosen.shape, self.width)
        return lax.psum((y * jax.nn.softmax(best)[..., None]).sum(1).astype(x.dtype), "model")

    def apply_on_owners(self, weights: Weights, rows: jax.Array, chosen: jax.Array) -> jax.Array:
        """Sends each row to the rank that has its expert, and back. It gives 0 if that is full."""
        ranks, on_a_rank = lax.axis_size("data"), len(weights["up"])
        room = math.ceil(len(rows) / ranks * self.capacity_factor)
        owners, experts = jnp.divmod(chosen, on_a_rank)
        is_owner = jax.nn.one_hot(owners, ranks, dtype=jnp.int32)
        places = (is_owner.cumsum(0) * is_owner).sum(1) - 1

        def send(x: jax.Array, padding: int) -> jax.Array:
            slots = jnp.full((ranks, room, *x.shape[1:]), padding, x.dtype)
            arrived = lax.all_to_all(slots.at[owners, places].set(x, mode="drop"), "data", 0, 0)
            return arrived.reshape(-1, *x.shape[1:])

        y = apply_experts(weights, send(rows, 0), send(experts, on_a_rank))
        returned = lax.all_to_all(y.reshape(ranks, room, -1), "data", 0, 0)
        return returned.at[owners, places].get(mode="fill", fill_value=0)


def apply_experts(weights: Weights, rows: jax.Array, chosen: jax.Array) -> jax.Array:
    """Each row goes through its expert among this rank's. Padding names the one after the last."""
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=len(weights["up"]))
    gate, up = (lax.ragged_dot(rows[order], weights[name], sizes) for name in ("gate", "up"))
    return lax.ragged_dot(jax.nn.silu(gate) * up, weights["down"], sizes)[jnp.argsort(order)]
