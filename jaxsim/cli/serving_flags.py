"""The options that describe a deployment and its load. Their names are those of `deployment_of` and `workload_of`."""

from pathlib import Path

from jaxsim.cli.flags import Flag, panel

MODEL = Flag("model", str, "A built-in name, a Hugging Face id, or a config.json or its folder.", required=True)
COSTS = (
    Flag("gpu", str, "A built-in name such as h200, or a .toml spec sheet."),
    Flag("costs", Path, "A cost file from `jaxsim fit` or `jaxsim calibrate`."),
    Flag("use_profile", bool, "Prefer a profile of this very model to the pack. On.", ("--profile/--no-profile",)),
)
_ENGINE = "Engine, as in `vllm serve`"
STEP = panel(
    _ENGINE,
    Flag(
        "quantization",
        str,
        "bf16, fp8, fp8_block, fp8_w8a16, nvfp4, nvfp4_w4a16, mxfp4, int4. By default, the config's.",
        ("--quantization", "-q"),
    ),
    Flag("kv_cache_dtype", str, "auto (the default), bfloat16 or fp8."),
    Flag("tensor_parallel_size", int, "GPUs that share each layer.", ("--tensor-parallel-size", "-tp")),
    Flag("pipeline_parallel_size", int, "Stages of layers.", ("--pipeline-parallel-size", "-pp")),
    Flag("data_parallel_size", int, "Ranks, each with its own requests.", ("--data-parallel-size", "-dp")),
    Flag(
        "enable_expert_parallel",
        bool,
        "Spread whole experts over the GPUs, not slices of each. Off.",
        ("--enable-expert-parallel/--no-enable-expert-parallel", "-ep"),
    ),
    Flag(
        "all2all_backend", str, "allgather_reducescatter (the default), deepep_low_latency or deepep_high_throughput."
    ),
    Flag("expert_skew", float, "Spread of the experts' popularity, over its mean. 0 is even. Not a flag of vLLM's."),
    Flag("enforce_eager", bool, "Do not pad steps to CUDA graphs. Off."),
)
SCHEDULER = panel(
    _ENGINE,
    Flag("max_num_seqs", int, "Running requests. By default, vLLM's for the GPU."),
    Flag("max_num_batched_tokens", int, "Tokens a step. By default, vLLM's for the GPU."),
    Flag("max_model_len", int, "Prompt and output tokens. By default, the model's, or the longest that fits."),
    Flag("block_size", int, "Tokens in a KV block. By default 16."),
    Flag("gpu_memory_utilization", float, "The fraction of memory that vLLM may use. By default 0.9."),
    Flag("num_gpu_blocks_override", int, "KV blocks. By default, what memory holds."),
    Flag("enable_prefix_caching", bool, "Reuse the KV of equal prefixes. On."),
    Flag("enable_chunked_prefill", bool, "Split prompts across steps. On."),
    Flag("long_prefill_token_threshold", int, "The most tokens of one prompt in a step. By default 0, which is off."),
    Flag("async_scheduling", bool, "Plan each step while the one before runs. On."),
)
ROUTING = panel(
    "Replicas",
    Flag("replicas", int, "Copies of the whole `vllm serve`, behind one router."),
    Flag("router", str, "load (vLLM's score, the default), round-robin or prefix-aware."),
    Flag("router_load_weight", float, "Prefix-aware: the uncached tokens that one of load is worth. By default 256."),
)
_NETWORK = "Network. By default, the GPU's links"
LINKS = panel(
    _NETWORK,
    Flag("hb_domain_size", int, "GPUs in an HB domain."),
    Flag("hb_bandwidth", str, "Inside a domain, per GPU and one way, such as 450GB/s."),
    Flag("hb_latency", str, "Inside a domain, per hop, such as 2us."),
    Flag("nic_bandwidth", str, "Per GPU and one way, such as 400Gb/s."),
    Flag("nic_latency", str, "Per hop, such as 10us."),
)
SWITCHES = panel(
    _NETWORK,
    Flag("fabric", str, "rail-only, rail-optimized (the default) or clos."),
    Flag("radix", int, "Ports of a switch. By default 64."),
    Flag("oversubscription", float, "A leaf switch's ports down, for each port up. By default 1."),
    Flag("cluster_gpus", int, "The size of the whole cluster, of whose network the deployment pays its share."),
)
_PRICES = "Prices. The network's are for 400 Gb/s"
GPU_PRICES = panel(
    _PRICES,
    Flag("gpu_usd_per_hour", float, "For a GPU with its host, without the network. Assumed for a built-in one."),
    Flag("gpu_power_w", float, "What a GPU draws. By default, its rating."),
)
AMORTIZATION = panel(_PRICES, Flag("amortization_years", float, "To write the network off. By default 4, assumed."))
NETWORK_PRICES = panel(
    _PRICES,
    Flag("switch_port_usd", float, "Dollars. By default 694."),
    Flag("switch_port_w", float, "Watts. By default 18."),
    Flag("transceiver_usd", float, "Dollars. By default 199."),
    Flag("transceiver_w", float, "Watts. By default 9."),
    Flag("hb_doubling_usd", float, "Per GPU, each time the HB domain doubles. By default 100, an assumption."),
    Flag("hb_doubling_w", float, "The same in watts. By default 2, an assumption."),
    Flag("bandwidth_exponent", float, "All grow as this power of bandwidth. By default 1, an assumption."),
)

# What changes a server's times, whatever the model and GPU.
ENGINE = (*STEP, *SCHEDULER, *ROUTING, *LINKS, *SWITCHES)

_SHOWN = ("gpu", "replicas", "tensor_parallel_size", "data_parallel_size")
POOLS = panel(
    "Disaggregation. Any GPU, engine, replica or link flag, after --prefill- or --decode-, sets that pool's",
    *(
        Flag(f"{pool}_{name}", kind, f"--{name.replace('_', '-')}, for the prefill pool.", hidden=not is_shown)
        for pool in ("prefill", "decode")
        for name, kind, *_ in (*COSTS, *STEP, *SCHEDULER, *ROUTING, *LINKS, *GPU_PRICES)
        for is_shown in [pool == "prefill" and name in _SHOWN]
    ),
)
DEPLOYMENT = (MODEL, *COSTS, *ENGINE, *POOLS, *GPU_PRICES, *AMORTIZATION, *NETWORK_PRICES)

LOAD = panel(
    "Load: a trace, or generated as in `vllm bench serve`",
    Flag("trace", Path, "A file of requests: CSV, JSON lines, Parquet, or a `vllm bench serve` result."),
    Flag("rate_scale", float, "Send the requests this many times as fast."),
    Flag("trace_block_size", int, "Tokens for each hash id, if the trace leaves it open."),
    Flag("trace_columns", str, "The trace's own names, as in time=A,input=B,output=C,ids=D."),
    Flag("trace_time_unit", str, "s, ms, us or ns, if the trace leaves it open."),
    Flag("num_prompts", int, "How many to generate, or to take from the trace's start."),
    Flag("input_len", int, "Prompt tokens.", ("--input-len", "--random-input-len")),
    Flag("output_len", int, "Output tokens.", ("--output-len", "--random-output-len")),
    Flag("request_rate", float, "Requests per second. By default, all at once."),
    Flag("burstiness", float, "Gamma shape of the gaps: 1 is Poisson, less is burstier."),
    Flag("range_ratio", float, "Lengths vary by up to this fraction.", ("--range-ratio", "--random-range-ratio")),
    Flag("prefix_len", int, "Shared tokens before each prompt.", ("--prefix-len", "--random-prefix-len")),
    Flag("num_prefixes", int, "How many different prefixes."),
    Flag("seed", int, "Of the generated load. By default 0."),
    Flag("max_concurrency", int, "A closed loop: at most this many are outstanding."),
)


def input_files(*groups: dict[str, object]) -> list[Path | None]:
    """The files among these groups' values, which no output may overwrite."""
    named = (value for group in groups for name, value in group.items() if name.endswith(("model", "gpu")))
    paths = (value for group in groups for value in group.values() if isinstance(value, Path))
    return [*paths, *(path for name in named if (path := Path(str(name))).is_file())]
