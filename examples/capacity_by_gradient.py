"""The request rate at which p99 TTFT reaches a limit, by Newton's method, for several limits on sequences at once."""

import jax
import jax.numpy as jnp

import jaxsim

LIMIT_MS = 500.0
deployment = jaxsim.deploy("Meta-Llama-3.1-8B", "rtxpro6000")
workload = jaxsim.generate(5000, input_len=1024, output_len=256, request_rate=1.0, range_ratio=0.8)


def log_excess(log_rate, max_num_seqs):
    result = jaxsim.simulate(deployment.replace(max_num_seqs=max_num_seqs), workload.at_rate(jnp.exp(log_rate)))
    return jnp.log(result.summary["p99_ttft_ms"] / LIMIT_MS)


evaluate = jax.jit(jax.vmap(jax.value_and_grad(log_excess)))
max_num_seqs = jnp.array([16, 32, 64, 128])
log_rate = jnp.zeros(len(max_num_seqs))
for step in range(25):
    excess, slope = evaluate(log_rate, max_num_seqs)
    longest_step = 0.7**step  # Latency is flat and then steep, so a full step would overshoot.
    log_rate -= jnp.clip(excess / jnp.maximum(slope, 0.1), -longest_step, longest_step)

for seqs, rate, excess in zip(max_num_seqs, jnp.exp(log_rate), evaluate(log_rate, max_num_seqs)[0], strict=True):
    print(f"max_num_seqs {seqs:3}: {rate:.2f} requests/s, p99 TTFT {LIMIT_MS * jnp.exp(excess):.0f} ms")
