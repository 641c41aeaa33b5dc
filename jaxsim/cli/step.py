"""`jaxsim step`."""

import json
from typing import Annotated

import typer

import jaxsim
from jaxsim.cli import options
from jaxsim.errors import InputError
from jaxsim.report.step import print_step, step_summary
from jaxsim.serving.scheduler import MAX_LIMIT, MAX_NUM_SEQS


def step(
    model: options.Model,
    gpu: options.Gpu = None,
    costs: options.Costs = None,
    use_profile: options.Profile = True,
    decodes: Annotated[int, typer.Option(min=0, max=MAX_NUM_SEQS, help="Requests that decode one token.")] = 0,
    context: Annotated[int, typer.Option(min=0, max=MAX_LIMIT, help="Tokens of KV that each decode has.")] = 0,
    prefill_tokens: Annotated[int, typer.Option(min=0, max=MAX_LIMIT, help="Tokens in one prefill chunk.")] = 0,
    cached: Annotated[int, typer.Option(min=0, max=MAX_LIMIT, help="Tokens of KV before that chunk.")] = 0,
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    tensor_parallel_size: options.TensorParallel = 1,
    enforce_eager: options.Eager = False,
    hb_bandwidth: options.HbBandwidth = None,
    hb_latency: options.HbLatency = None,
    as_json: options.Json = False,
) -> None:
    """Break the time of one engine step down by operator."""
    if bool(decodes) != bool(context) or (cached and not prefill_tokens) or not (decodes or prefill_tokens):
        raise InputError("Give --decodes with --context, or --prefill-tokens with or without --cached, or both.")
    deployment = jaxsim.deploy(
        model,
        gpu,
        costs=costs,
        use_profile=use_profile,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        tensor_parallel_size=tensor_parallel_size,
        enforce_eager=enforce_eager,
        hb_bandwidth=hb_bandwidth,
        hb_latency=hb_latency,
    )
    summary = step_summary(deployment, decodes, context, prefill_tokens, cached)
    if as_json:
        typer.echo(json.dumps(summary, allow_nan=False))
    else:
        print_step(summary)
