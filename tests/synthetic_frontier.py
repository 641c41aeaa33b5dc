"""Small files in the formats of Frontier and nccl-tests, written from the laws of `synthetic_profile`."""

import itertools
import json

import pandas as pd
import synthetic_profile as laws

SAVE_US = 2  # Writing the KV cache, which the laws of attention include.
SHARED_US = 5  # Of a prefill's fixed time, what a step pays once.
ROUTING_US = 9  # Part of the law of MoE.
DIMENSIONS = {"n_embd": 512, "n_kv_head": 2}


def attention_us(tokens, cached, decodes, context):
    """Without the term in the longest context, which equal contexts cannot show."""
    return laws.attention_us(tokens, cached, decodes, decodes * context, 0)


def prefill_us(tokens, cached=0):
    return attention_us(tokens, cached, 0, 0)


def decode_us(decodes, context):
    return attention_us(0, 0, decodes, context)


def chunks_us(lengths):
    return SHARED_US + sum(prefill_us(tokens) - SHARED_US for tokens in lengths)


def _timed(**operators_us):
    return {f"time_stats.{name}.median": time_us / 1000 for name, time_us in operators_us.items()}


def _attention_row(prefill_us=0.0, decode_us=0.0, **columns):
    times = _timed(attn_kv_cache_save=SAVE_US, attn_prefill=prefill_us, attn_decode=decode_us)
    sizes = {"batch_size": 1, "prefill_chunk_size": 0, "kv_cache_size": 0, "is_prefill": True}
    return times | DIMENSIONS | {"num_tensor_parallel_workers": 1} | sizes | columns


def attention(contexts=laws.CONTEXTS):
    """Every kind of row, in one table."""
    rows = [
        _attention_row(prefill_us(tokens, cached) - SAVE_US, prefill_chunk_size=tokens, kv_cache_size=cached)
        for tokens, cached in itertools.product(laws.CHUNKS, (0, *contexts))
    ]
    rows += [
        _attention_row(0, decode_us(n, context) - SAVE_US, batch_size=n, kv_cache_size=context, is_prefill=False)
        for n, context in itertools.product(laws.DECODES, laws.CONTEXTS)
    ]
    rows += [
        _attention_row(
            chunks_us(lengths) - SAVE_US, batch_size=len(lengths), is_mixed_batch=True, seq_lens=str(lengths)
        )
        for lengths in ([16, 32], [64, 16, 16], [128] * 8, [32, 256, 64, 512])
    ]
    for tokens, n, context in itertools.product(laws.CHUNKS[::2], laws.DECODES, laws.CONTEXTS[2:]):
        whole_us = attention_us(tokens, 0, n, context)
        lists = {"prefill_seq_lens": [tokens], "prefill_kv_cache_sizes": [0], "decode_kv_cache_sizes": [context] * n}
        parts_us = prefill_us(tokens) - SAVE_US, whole_us - prefill_us(tokens)
        rows.append(_attention_row(*parts_us, batch_size=n + 1, is_true_mixed_batch=True, **lists))
    return pd.DataFrame(rows)


def linear(degrees=(1,), launch_us=0):
    """As Frontier writes it, with the operators that every GPU repeats timed only at the first degree."""
    rows = []
    for degree, tokens in itertools.product(degrees, laws.TOKENS):
        gemms = ["attn_pre_proj", "attn_post_proj", "mlp_up_proj", "mlp_down_proj"]
        times_us = dict.fromkeys(gemms, laws.gemm_us(tokens) / degree) | {"attn_rope": 1 + launch_us, "mlp_act": 1}
        if degree == degrees[0]:
            times_us |= {"emb": 7, "input_layernorm": 2, "post_attention_layernorm": 2}
        sizes = {"num_tokens": tokens, "num_tensor_parallel_workers": degree}
        timer = {"measurement_type": "CUDA_EVENT" if launch_us else "KERNEL_ONLY"}
        rows.append(_timed(**times_us) | DIMENSIONS | sizes | timer)
    return pd.DataFrame(rows)


def moe():
    rows = []
    for power, experts, groups in itertools.product(range(12), (2, 4, 8, 16), (1, 2)):
        if experts <= 2 * (tokens := 2**power):
            routing = dict.fromkeys(["moe_gating_linear", "moe_gating_routing_topk", "moe_shuffling"], ROUTING_US / 3)
            times = _timed(moe_grouped_gemm=(laws.moe_us(tokens, experts) - ROUTING_US) / groups, **routing)
            sizes = {"num_tokens": tokens, "expert_parallel_size": groups, "num_tensor_parallel_workers": 1}
            rows.append(times | sizes | {"num_experts": 16, "expert_utilization": experts / 16})
    return pd.DataFrame(rows)


def write(folder, config=laws.CONFIG, **tables):
    """Returns `folder`, which holds the model's config and a CSV file for each table."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name, rows in tables.items():
        rows.to_csv(folder / f"{name}.csv", index=False)
    return folder


def nccl_log(time_us, sizes, name="all_reduce", hosts=1, gpus=4, device="NVIDIA H100 80GB HBM3", is_old=False):
    """One run. Older versions name no collective and print no root."""
    factor = {"all_reduce": 2}.get(name, 1) * (gpus - 1) / gpus
    lines = [] if is_old else [f"# Collective test starting: {name}_perf"]
    lines += ["# nThread 1 nGpus 1 minBytes 8 maxBytes 128"]
    lines += [f"#  Rank {rank} Pid 7 on host{rank % hosts} device  0 [0x1b] {device}" for rank in range(gpus)]
    lines += [f"#  size  count  type  redop {'' if is_old else 'root'} time algbw busbw error", "h:7:7 [0] NCCL INFO"]
    labels = ("sum" if "reduce" in name else "") if is_old else "sum  -1"
    for size in sizes:
        algbw = size / time_us(size) / 1e3
        group = f"{algbw:.2f} {factor * algbw:.2f} N/A"
        lines.append(f" {size} {size // 4} float {labels} {time_us(size):.2f} {group} {2 * time_us(size):.2f} {group}")
    return "\n".join(lines) + "\n"
