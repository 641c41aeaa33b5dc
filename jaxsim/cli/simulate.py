"""`jaxsim simulate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxsim
from jaxsim.cli import options, status
from jaxsim.cli.options import engine, output
from jaxsim.files import check_outputs, write_whole
from jaxsim.report.serving import print_serving, serving_summary
from jaxsim.serving.load import slo_of, workload_of


def _load(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Load: a trace, or generated as in `vllm bench serve`")


def simulate(
    model: options.Model,
    gpu: options.Gpu = None,
    costs: options.Costs = None,
    use_profile: options.Profile = True,
    trace: Annotated[Path | None, _load("An Azure CSV or Mooncake JSONL file.")] = None,
    rate_scale: Annotated[float, _load("Send the requests this many times as fast.")] = 1.0,
    trace_block_size: Annotated[int | None, _load("Tokens for each hash id, if the trace leaves it open.")] = None,
    num_prompts: Annotated[int | None, _load("How many to generate, or to take from the trace's start.")] = None,
    input_len: Annotated[int | None, _load("Prompt tokens.", "--input-len", "--random-input-len")] = None,
    output_len: Annotated[int | None, _load("Output tokens.", "--output-len", "--random-output-len")] = None,
    request_rate: Annotated[float | None, _load("Requests per second. By default, all at once.")] = None,
    burstiness: Annotated[float | None, _load("Gamma shape of the gaps: 1 is Poisson, less is burstier.")] = None,
    range_ratio: Annotated[
        float | None, _load("Lengths vary by up to this fraction.", "--range-ratio", "--random-range-ratio")
    ] = None,
    prefix_len: Annotated[
        int | None, _load("Shared tokens before each prompt.", "--prefix-len", "--random-prefix-len")
    ] = None,
    num_prefixes: Annotated[int | None, _load("How many different prefixes.")] = None,
    seed: Annotated[int | None, _load("Of the generated load. By default 0.")] = None,
    max_concurrency: Annotated[int | None, _load("A closed loop: at most this many are outstanding.")] = None,
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    tensor_parallel_size: options.TensorParallel = 1,
    max_num_seqs: Annotated[int | None, engine("Running requests. By default, vLLM's for the GPU.")] = None,
    max_num_batched_tokens: Annotated[int | None, engine("Tokens a step. By default, vLLM's for the GPU.")] = None,
    max_model_len: Annotated[int | None, engine("Prompt and output tokens. By default, the model's.")] = None,
    block_size: Annotated[int, engine("Tokens in a KV block.")] = 16,
    gpu_memory_utilization: Annotated[float, engine("The fraction of memory that vLLM may use.")] = 0.9,
    num_gpu_blocks_override: Annotated[int | None, engine("KV blocks. By default, what memory holds.")] = None,
    enable_prefix_caching: Annotated[bool, engine("Reuse the KV of equal prefixes.")] = True,
    enable_chunked_prefill: Annotated[bool, engine("Split prompts across steps.")] = True,
    long_prefill_token_threshold: Annotated[int, engine("The most tokens of one prompt in a step; 0 is off.")] = 0,
    async_scheduling: Annotated[bool, engine("Plan each step while the one before runs.")] = True,
    enforce_eager: options.Eager = False,
    hb_bandwidth: options.HbBandwidth = None,
    hb_latency: options.HbLatency = None,
    goodput: Annotated[
        list[str] | None, output("An SLO in milliseconds, such as ttft:500, tpot:50 or e2el:20000. Repeatable.")
    ] = None,
    sensitivity: Annotated[bool, output("Add elasticities to the rate, costs and hardware.", "--sensitivity")] = False,
    requests_out: Annotated[Path | None, output("A CSV file with a row for each request.")] = None,
    timeline_out: Annotated[Path | None, output("A CSV file of the queue and KV use over time.")] = None,
    as_json: options.Json = False,
) -> None:
    """Simulate one vLLM replica, and print what `vllm bench serve` would measure."""
    deployment = jaxsim.deploy(
        model,
        gpu,
        costs=costs,
        use_profile=use_profile,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        tensor_parallel_size=tensor_parallel_size,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        max_model_len=max_model_len,
        block_size=block_size,
        gpu_memory_utilization=gpu_memory_utilization,
        num_gpu_blocks_override=num_gpu_blocks_override,
        enable_prefix_caching=enable_prefix_caching,
        enable_chunked_prefill=enable_chunked_prefill,
        long_prefill_token_threshold=long_prefill_token_threshold,
        async_scheduling=async_scheduling,
        enforce_eager=enforce_eager,
        hb_bandwidth=hb_bandwidth,
        hb_latency=hb_latency,
    )
    slo = slo_of(goodput)
    check_outputs(
        [requests_out, timeline_out], inputs=[trace, costs, Path(gpu) if gpu and gpu.endswith(".toml") else None]
    )
    workload = workload_of(
        trace,
        trace_block_size,
        num_prompts,
        rate_scale,
        max_concurrency,
        input_len=input_len,
        output_len=output_len,
        request_rate=request_rate,
        burstiness=burstiness,
        range_ratio=range_ratio,
        prefix_len=prefix_len,
        num_prefixes=num_prefixes,
        seed=seed,
    )

    result = jaxsim.simulate(deployment, workload, slo)
    if sensitivity:
        status.update("Differentiating")
    summary = serving_summary(
        deployment, result, jaxsim.elasticities(deployment, workload, slo) if sensitivity else None
    )
    for path, table in ((requests_out, result.requests), (timeline_out, result.timeline)):
        if path is not None:
            write_whole(path, table().to_csv(index=False, lineterminator="\n"))
    if as_json:
        typer.echo(json.dumps(summary, allow_nan=False))
    else:
        print_serving(summary)
