"""A step cost simple enough to write twice: for the engine, and in plain Python for the plain scheduler."""

import equinox as eqx
import jax.numpy as jnp

from jaxsim.serving.cluster import Cluster, Pool


class ToyCost(eqx.Module):
    step: float = 0.011
    token: float = 4.5e-4
    context: float = 8e-7
    longest: float = 2e-6
    pair: float = 2e-7

    def chunk_s(self, tokens, cached):
        return self.pair * tokens * (cached + tokens / 2)

    def step_s(self, batch):
        work_s = self.token * batch.padded_tokens + self.context * batch.context_sum + self.longest * batch.context_max
        return jnp.where(batch.decodes + batch.chunks > 0, self.step + work_s + batch.chunk_s, 0.0)

    def plain_step_s(self, contexts, chunks, padded_tokens):
        attention_s = self.context * sum(contexts) + self.longest * max(contexts, default=0)
        return self.step + self.token * padded_tokens + attention_s + sum(self.chunk_s(*chunk) for chunk in chunks)


FIXED_STEP = ToyCost(step=0.25, token=0.0, context=0.0, longest=0.0, pair=0.0)


def alone(cost, scheduler):
    return Cluster((Pool(cost, scheduler),))
