"""A small profile in LLMServingSim's format, written from known laws in microseconds."""

import itertools
import json

import pandas as pd

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 1024,
    "vocab_size": 1000,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
MOE_CONFIG = CONFIG | {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}

TOKENS = (1, 2, 4, 8, *range(16, 513, 16))
CHUNKS = (16, 32, 64, 128, 256, 512)
CONTEXTS = (16, 128, 512, 1024, 2048, 4096)
DECODES = (1, 2, 4, 8, 16, 32)


def gemm_us(tokens):
    return 10 + 20 * -(-tokens // 128)  # Tiles of 128 rows.


def head_us(sequences):
    return 100 + 2 * sequences


def moe_us(tokens, experts):
    return 15 + 6 * max(experts, 2 * tokens / 64)


def attention_us(tokens, cached, decodes, context_sum, context_max):
    prefill = (8 + 0.05 * tokens + cached * (0.002 + 1e-5 * tokens)) * (tokens > 0)
    packing_lost = 3 if tokens else 1
    return prefill + (5 + 0.003 * packing_lost * context_sum + 0.01 * context_max) * (decodes > 0)


def write_profile(folder, config=CONFIG, degrees=(1,), hardware="RTX4090"):
    """Returns `folder`, whose `model` subfolder holds the config. MoE rows are written only at TP 1."""
    (folder / "model").mkdir(parents=True)
    (folder / "model" / "config.json").write_text(json.dumps(config))
    meta = {"model": "someone/tiny", "hardware": hardware, "vllm_version": "0.19.0"}
    (folder / "meta.yaml").write_text(json.dumps(meta))
    has_experts = "num_local_experts" in config
    for degree in degrees:
        (folder / f"tp{degree}").mkdir()
        for name, rows in _tables(has_experts, degree).items():
            rows.to_csv(folder / f"tp{degree}" / name, index=False)
    return folder


def _tables(has_experts, degree):
    gemms = ["qkv_proj", "o_proj", *([] if has_experts else ["gate_up_proj", "down_proj"])]
    dense = [(name, tokens, gemm_us(tokens) / degree) for name in gemms for tokens in TOKENS]
    small_us = {"embedding": 7, "final_layernorm": 2, "layernorm": 3}
    dense += [(name, tokens, time_us) for name, time_us in small_us.items() for tokens in TOKENS]
    head = [("lm_head", n, head_us(n) - 10) for n in range(1, 33)] + [("sampler", n, 10) for n in range(1, 33)]

    prefills = [(0, 0), *itertools.product(CHUNKS, (0, *CONTEXTS))]
    equal = [
        (*prefill, n, context, attention_us(*prefill, n, n * context, context))
        for prefill in prefills
        for n, context in [(0, 0), *itertools.product(DECODES, CONTEXTS)]
        if prefill[0] or n
    ]
    # As in the real files, these times are sums over three iterations.
    skew = [
        (*prefill, n, 1, big // 4, big, 3 * attention_us(*prefill, n, n * big, big), 3 * unequal_us)
        for prefill, n, big in itertools.product(prefills[::7], DECODES[1:], CONTEXTS[2:])
        for unequal_us in [attention_us(*prefill, n, big + (n - 1) * big // 4, big)]
    ]
    tables = {
        "dense.csv": pd.DataFrame(dense, columns=["layer", "tokens", "time_us"]),
        "per_sequence.csv": pd.DataFrame(head, columns=["layer", "sequences", "time_us"]),
        "attention.csv": pd.DataFrame(
            equal, columns=["prefill_chunk", "kv_prefill", "n_decode", "kv_decode", "time_us"]
        ),
        "skew.csv": pd.DataFrame(skew, columns=["pc", "kp", "n", "nb", "kvs", "kv_big", "t_max_us", "t_skew_us"]),
    }
    if has_experts and degree == 1:
        sizes = itertools.product([2**power for power in range(12)], (2, 4, 8, 16))
        moe = [(tokens, experts, moe_us(tokens, experts)) for tokens, experts in sizes if experts <= 2 * tokens]
        tables["moe.csv"] = pd.DataFrame(moe, columns=["tokens", "activated_experts", "time_us"])
    return tables
