import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsim.costs import AttentionWork, ReferencePrefill, builtin_costs, expected_active_experts
from jaxsim.specs import load_gpu, load_model
from jaxsim.step import Batch, CostScale, StepCost, step_cost
from jaxsim.step.cost import CHUNK_CACHED, CHUNK_TOKENS, DOUBLINGS, SEQUENCES, TOKENS
from jaxsim.topology import Link

LLAMA, QWEN = load_model("Meta-Llama-3.1-8B"), load_model("Qwen3-30B-A3B")
LLAMA_KERNELS = builtin_costs(LLAMA, load_gpu("rtx4090")).kernels(LLAMA, 1)
QWEN_KERNELS = builtin_costs(QWEN, load_gpu("rtxpro6000")).kernels(QWEN, 2)
LINK = Link(50e9, 3e-6)
STEPS = 4000

tabulate = jax.jit(step_cost, static_argnums=(0, 2))


@jax.jit
def times_s(cost: StepCost, work: AttentionWork):
    """Steps of at most one chunk, unpadded."""

    def one(tokens, cached, decodes, context_sum, context_max):
        chunks, chunk_s = (tokens > 0).astype(int), cost.chunk_s(tokens, cached)
        return cost.step_s(Batch(decodes, context_sum, context_max, chunks, tokens, chunk_s, tokens + decodes))

    return jax.vmap(one)(*work)


def sizes(rng, largest):
    """Log-uniform, with many on the powers of 2 where cells and knots meet."""
    powers = rng.uniform(0, np.log2(largest), STEPS)
    return (2 ** np.where(rng.random(STEPS) < 0.3, powers.round(), powers)).astype(int)


def random_work(rng, most_tokens=2**18, most_context=2**21, most_decodes=2**15):
    tokens = sizes(rng, most_tokens) * (rng.random(STEPS) < 0.6)
    decodes = sizes(rng, most_decodes) * (rng.random(STEPS) < 0.8)
    longest = sizes(rng, most_context) * (decodes > 0)
    others = ((decodes - 1) * longest * rng.uniform(0, 1.3, STEPS).clip(max=1)).astype(int)
    return AttentionWork(tokens, sizes(rng, most_context) - 1, decodes, longest + others, longest)


def attention_only():
    return CostScale(dense=0, moe=0, head=0, collective=0)


@pytest.mark.parametrize("grid", [TOKENS, SEQUENCES, DOUBLINGS, CHUNK_TOKENS, CHUNK_CACHED])
def test_every_number_falls_in_the_cell_that_spans_it(grid):
    numbers = np.append(np.arange(2 * grid.top), 2**40)
    expected = np.searchsorted(grid.ends[0], numbers, side="right") - 1
    np.testing.assert_array_equal(jax.jit(jax.vmap(grid.cell))(numbers), expected)


@pytest.mark.parametrize("form", ["ramps", "reference"])
def test_more_work_never_takes_less_time_whatever_the_parameters(form):
    rng = np.random.default_rng(1)
    kernels = QWEN_KERNELS
    if form == "reference":
        attention = dataclasses.replace(kernels.attention, prefill=ReferencePrefill(jnp.zeros(5), (16, 100, 2048)))
        kernels = dataclasses.replace(kernels, attention=attention)

    def scramble(leaf):
        # Mostly zeros and of any size, so that one term's fall cannot hide behind another's rise.
        kept = rng.random(leaf.shape) < rng.choice([0, 0.05, 1]) if leaf.ndim else rng.random() < 0.6
        return np.asarray(rng.normal(size=leaf.shape) * 10 ** rng.uniform(-9, 0, leaf.shape) * kept)

    for _ in range(60):
        cost = tabulate(QWEN, jax.tree.map(scramble, kernels), 2, LINK, jax.tree.map(scramble, CostScale()))
        work = random_work(rng)
        before_s = times_s(cost, work)
        assert (before_s >= 0).all()
        more = np.where(rng.random(STEPS) < 0.5, 1, sizes(rng, 2**14))
        for larger in (
            work._replace(tokens=work.tokens + more),
            work._replace(cached=work.cached + more),
            work._replace(decodes=work.decodes + more),
            work._replace(context_sum=work.context_sum + more),
            work._replace(context_max=work.context_max + more),
        ):
            assert (times_s(cost, larger) >= before_s * (1 - 1e-9)).all()


def test_an_empty_step_and_an_empty_chunk_take_no_time():
    cost = tabulate(QWEN, QWEN_KERNELS, 2, LINK, CostScale())
    assert cost.step_s(Batch(0, 0, 0, 0, 0, 0.0, 0)) == 0
    assert cost.chunk_s(0, 5000) == 0


def test_a_decode_step_is_affine_in_its_contexts():
    cost = tabulate(LLAMA, LLAMA_KERNELS, 1, LINK, CostScale())
    work = random_work(np.random.default_rng(2))._replace(tokens=np.zeros(STEPS, int))

    def after_s(steps):
        grown = {"context_sum": work.context_sum + steps * work.decodes, "context_max": work.context_max + steps}
        return times_s(cost, work._replace(**grown))

    np.testing.assert_allclose(after_s(50_000), (after_s(0) + after_s(100_000)) / 2, rtol=1e-12)


def test_the_tables_hold_the_attention_modules():
    cost = tabulate(LLAMA, LLAMA_KERNELS, 1, LINK, attention_only())
    rng = np.random.default_rng(3)
    # This profile's knots are all edges of cells, so every measured length is exact. Longer ones are at the corners.
    measured = random_work(rng, most_tokens=2048)
    corners = measured._replace(
        tokens=rng.choice(CHUNK_TOKENS.ends.ravel(), STEPS), cached=rng.choice(CHUNK_CACHED.ends.ravel(), STEPS)
    )
    for work in (measured, corners):
        np.testing.assert_allclose(times_s(cost, work), LLAMA.layers * LLAMA_KERNELS.attention(work), rtol=1e-9)


def test_a_step_is_the_sum_of_its_operators_with_the_stairs_kept():
    cost = tabulate(QWEN, QWEN_KERNELS, 2, LINK, CostScale(prefill_attention=0, decode_attention=0))
    padded = np.arange(40, 2049)
    step_s = jax.vmap(lambda tokens: cost.step_s(Batch(30, 0, 0, 2, 10, 0.0, tokens)))(padded)

    kernels = QWEN_KERNELS
    layer_s = kernels.layer(padded) + kernels.moe(8 * padded, expected_active_experts(QWEN, padded))
    all_reduces_s = (2 * 48 + 1) * (2 * 3e-6 + padded * 2048 * 2 / 50e9)
    head_s = kernels.head(np.array(32)) + 3e-6 + 32 * 151936 * 2 / 2 / 50e9
    np.testing.assert_allclose(step_s, 48 * layer_s + kernels.embedding(padded) + all_reduces_s + head_s, rtol=1e-4)


def test_chunks_in_one_step_share_one_launch():
    cost = tabulate(LLAMA, LLAMA_KERNELS, 1, LINK, attention_only())
    together_s = cost.step_s(Batch(0, 0, 0, 2, 1024, 2 * cost.chunk_s(512, 0), 1024))
    prefill = LLAMA_KERNELS.attention.prefill
    assert together_s == pytest.approx(32 * float(2 * prefill(np.array(512), np.array(0)) - prefill.launch_s))


def test_a_ring_all_reduce_sends_twice_all_but_its_own_share():
    assert Link(100e9, 1e-6).all_reduce_s(8e9, 8) == pytest.approx(14 * 1e-6 + 14 * 1e9 / 100e9)
    assert Link(100e9, 1e-6).all_reduce_s(8e9, 1) == 0


def test_costs_of_different_models_gpus_and_degrees_can_share_a_vmap():
    costs = [tabulate(LLAMA, LLAMA_KERNELS, 1, LINK, CostScale()), tabulate(QWEN, QWEN_KERNELS, 2, LINK, CostScale())]
    work = random_work(np.random.default_rng(4))
    stacked = jax.tree.map(lambda *tables: jnp.stack(tables), *costs)
    np.testing.assert_allclose(jax.vmap(times_s, (0, None))(stacked, work), [times_s(cost, work) for cost in costs])


def test_derivatives_match_differences_and_the_scales_account_for_all_the_time():
    work = random_work(np.random.default_rng(5), 2048, 16384, 256)

    def total_s(inputs):
        kernels, link, scale = inputs
        return times_s(tabulate(QWEN, kernels, 2, link, scale), work).sum()

    inputs = (QWEN_KERNELS, LINK, CostScale())
    gradient = jax.jit(jax.grad(total_s))(inputs)
    assert sum(jax.tree.leaves(gradient[2])) == pytest.approx(float(total_s(inputs)), rel=1e-9)

    leaves, structure = jax.tree.flatten(inputs)
    for index, derivative in enumerate(jax.tree.leaves(gradient)):
        low_s, high_s = (
            total_s(structure.unflatten([*leaves[:index], leaves[index] * factor, *leaves[index + 1 :]]))
            for factor in (1 - 1e-5, 1 + 1e-5)
        )
        assert high_s != low_s
        assert np.vdot(derivative, leaves[index]) == pytest.approx(float(high_s - low_s) / 2e-5, rel=1e-3)


def test_the_chunk_table_stays_near_a_module_whose_knots_are_inside_its_cells():
    cost = tabulate(QWEN, QWEN_KERNELS, 2, LINK, attention_only())
    work = random_work(np.random.default_rng(6), most_tokens=2**16)
    np.testing.assert_allclose(times_s(cost, work), QWEN.layers * QWEN_KERNELS.attention(work), rtol=0.03)
