"""The studies of search_quality.py. Traffic is generated, and every price is an assumption."""

from jaxsim.search import Study

CHAT = {"num_prompts": 2000, "input_len": 1024, "output_len": 256, "range_ratio": 0.8, "burstiness": 0.7}
SUMMARIES = {"num_prompts": 2000, "input_len": 4096, "output_len": 128, "range_ratio": 0.6}
LIMITS = {"max_num_seqs": [16, 32, 64, 128, 256], "max_num_batched_tokens": [512, 1024, 2048, 8192]}
GPU_USD = {"a100": 12e3, "h100": 25e3, "h200": 30e3, "b200": 45e3}
FABRICS = ["rail-only", "rail-optimized", "clos"]
HB_GB, NIC_GB = [100, 200, 450, 900], [100, 200, 400, 800]
LINKS = {"hb_bandwidth": [f"{each}GB/s" for each in HB_GB], "nic_bandwidth": [f"{each}Gb/s" for each in NIC_GB]}
ANY_LINKS = {"hb_bandwidth": {"min": "50GB/s", "max": "1800GB/s"}, "nic_bandwidth": {"min": "50Gb/s", "max": "1.6Tb/s"}}


def at_most(**limits):
    return {metric: {"max": limit} for metric, limit in limits.items()}


def training(model, gpus, global_batch_size, gpu="h100", **settings):
    given = {"model": model, "gpu": gpu, "gpus": gpus, "global_batch_size": global_batch_size}
    return Study(**given, gpu_usd=GPU_USD, context_parallel_size=1, **settings)


def tokens_per_usd(design):
    """A GPU is priced by its arithmetic and its memory's bandwidth, each dearer than in proportion."""
    gpu_usd = 1.0 + 0.7 * (design["bf16_tflops"] / 1000) ** 1.5 + 0.8 * (design["memory_bandwidth"] / 3.35e12) ** 1.5
    return 3600 * design["output_throughput"] / (design["gpus"] * gpu_usd + design["network_usd_per_hour"])


ENUMERABLE = {
    "Cheapest 8B fleet": Study(
        model="Meta-Llama-3.1-8B",
        gpu=["a100", "h100", "l40s"],
        replicas={"min": 2, "max": 8},
        tensor_parallel_size=[1, 2],
        request_rate=35,
        minimize="usd_per_hour",
        constraints=at_most(p99_ttft_ms=600, p99_tpot_ms=40),
        **LIMITS | CHAT,
    ),
    "32B goodput per dollar": Study(
        model="Qwen3-32B",
        gpu=["h100", "h200"],
        tensor_parallel_size=[1, 2, 4],
        request_rate=[2, 3, 4, 6, 8, 12, 16, 24],
        goodput="ttft:800 tpot:40",
        maximize="goodput_per_usd",
        constraints={"slo_attainment": {"min": 0.95}},
        **LIMITS | CHAT,
    ),
    "MoE goodput under a power cap": Study(
        model="Qwen3-30B-A3B",
        gpu=["h100", "h200", "b200"],
        replicas=[2, 3, 4, 6, 8],
        tensor_parallel_size=[1, 2],
        request_rate=16,
        goodput="ttft:400 tpot:20",
        maximize="request_goodput",
        constraints=at_most(power_w=3500),
        **LIMITS | SUMMARIES,
    ),
    "70B closed loop per GPU": Study(
        model="Meta-Llama-3.1-70B",
        gpu="h100",
        tensor_parallel_size=[2, 4, 8],
        quantization=["bf16", "fp8"],
        kv_cache_dtype=["auto", "fp8"],
        max_concurrency=[8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256],
        max_num_batched_tokens=[512, 1024, 2048, 4096, 8192],
        maximize="output_throughput_per_gpu",
        constraints={"tokens_per_s_per_user": {"min": 40}} | at_most(p90_ttft_ms=1000),
        **CHAT,
    ),
    "Lowest tail within a budget": Study(
        model="Qwen3-32B",
        gpu=["h100", "h200"],
        replicas=[2, 3, 4, 5, 6, 8],
        tensor_parallel_size=[1, 2, 4],
        hb_bandwidth=LINKS["hb_bandwidth"],
        max_num_batched_tokens=[512, 1024, 2048, 4096, 8192],
        request_rate=6,
        minimize="p99_e2el_ms",
        constraints=at_most(usd_per_hour=33, p99_itl_ms=80),
        **SUMMARIES,
    ),
    "175B network within a budget": training(
        "GPT-175B",
        1024,
        1024,
        hb_domain_size=[4, 8, 16, 32, 64, 128],
        fabric=FABRICS,
        oversubscription=[1, 3],
        minimize="iteration_s",
        constraints=at_most(network_cost_usd=4e6),
        **LINKS,
    ),
    "Cheapest cluster for a deadline": training(
        "GPT-175B",
        [512, 768, 1024, 1536, 2048],
        1536,
        gpu=["a100", "h100", "b200"],
        hb_domain_size=[8, 32],
        fabric="rail-only",
        minimize="total_cost_usd",
        constraints=at_most(iteration_s=6.5),
        **LINKS,
    ),
    "MoE under a power cap": training(
        "Mixtral-8x7B-v0.1",
        256,
        512,
        hb_domain_size=[2, 4, 8, 16, 64],
        fabric=FABRICS,
        radix=[32, 64],
        maximize="tokens_per_s",
        constraints=at_most(network_power_w=25e3),
        **LINKS,
    ),
    "Layout and network, little memory": training(
        "GPT-175B",
        1024,
        1024,
        tensor_parallel_size=[1, 2, 4, 8, 16],
        pipeline_parallel_size=[2, 4, 8, 16, 32],
        hb_domain_size=[8, 16],
        maximize="mfu",
        constraints=at_most(memory_gib=40, network_cost_usd=6e6),
        **LINKS,
    ),
    "Leanest network for an MFU": training(
        "GPT-175B",
        2048,
        1024,
        gpu="h200",
        hb_domain_size=[1, 4, 8, 32, 128],
        fabric=FABRICS[:2],
        oversubscription=[1, 2, 7],
        minimize="network_cost_usd",
        constraints={"mfu": {"min": 0.38}},
        **LINKS,
    ),
}
_NETWORK = {"hb_domain_size": {"min": 1, "max": 256}, "oversubscription": {"min": 1, "max": 8}, "fabric": FABRICS}
_NETWORK |= {"radix": [32, 64, 128], **ANY_LINKS}
_ANY_LIMITS = {"max_num_seqs": {"min": 8, "max": 512}, "max_num_batched_tokens": {"min": 512, "max": 16384}}
LARGE = {
    "Fastest 175B cluster within a budget": training(
        "GPT-175B",
        [1024, 2048, 4096],
        1024,
        gpu=["h100", "h200", "b200"],
        minimize="iteration_s",
        constraints=at_most(total_cost_usd=100e6, total_power_w=2.5e6),
        **_NETWORK,
    ),
    "Cheapest MoE cluster for a deadline": training(
        "Mixtral-8x7B-v0.1",
        [128, 256, 512, 1024],
        1024,
        gpu=["a100", "h100", "b200"],
        minimize="total_cost_usd",
        constraints=at_most(iteration_s=3.6),
        **_NETWORK,
    ),
    "GPU and engine designed together": Study(
        model="Qwen3-32B",
        gpu="h100",
        bf16_tflops={"min": 300, "max": 3000},
        memory_bandwidth={"min": "1TB/s", "max": "10TB/s"},
        hb_bandwidth=ANY_LINKS["hb_bandwidth"],
        tensor_parallel_size=[1, 2, 4],
        kv_cache_dtype=["auto", "fp8"],
        request_rate=1,
        rate_scale={"min": 1, "max": 60},
        maximize=tokens_per_usd,
        constraints=at_most(p99_ttft_ms=800, mean_tpot_ms=20),
        **_ANY_LIMITS | CHAT,
    ),
}
