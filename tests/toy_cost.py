"""A step cost simple enough to write twice: for the engine, and in plain Python for the plain scheduler."""

import equinox as eqx
import jax.numpy as jnp

from jaxsim.serving.cluster import Cluster, Pool

SHARES = {1: [1.0], 2: [0.375, 0.625], 3: [0.5, 0.125, 0.375], 4: [0.25, 0.25, 0.125, 0.375]}


class ToyCost(eqx.Module):
    step: float = 0.011
    token: float = 4.5e-4
    context: float = 8e-7
    longest: float = 2e-6
    pair: float = 2e-7
    group_token: float = 1e-4
    front_end_s: float = 0.0
    front_end_token_s: float = 0.0

    def chunk_s(self, tokens, cached):
        return self.pair * tokens * (cached + tokens / 2)

    def step_s(self, batch):
        work_s = self.token * batch.padded_tokens + self.context * batch.context_sum + self.longest * batch.context_max
        if batch.group_tokens is not None:
            work_s += self.group_token * batch.group_tokens
        return jnp.where(batch.decodes + batch.chunks > 0, self.step + work_s + batch.chunk_s, 0.0)

    def stages_s(self, batch, stages):
        return self.step_s(batch) * jnp.array(SHARES[stages])

    def plain_step_s(self, contexts, chunks, padded_tokens):
        attention_s = self.context * sum(contexts) + self.longest * max(contexts, default=0)
        return self.step + self.token * padded_tokens + attention_s + sum(self.chunk_s(*chunk) for chunk in chunks)


FIXED_STEP = ToyCost(step=0.25, token=0.0, context=0.0, longest=0.0, pair=0.0, group_token=0.0)


def alone(cost, scheduler):
    return Cluster((Pool(cost, scheduler),))
