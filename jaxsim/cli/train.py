"""`jaxsim train`."""

from typing import Annotated, Any

import typer

import jaxsim
from jaxsim.cli import options
from jaxsim.cli.results import deliver
from jaxsim.files import check_outputs


def _recipe(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Recipe")


def _layout(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Layout: what is left out is searched")


def _network(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Network: by default, the GPU's")


def train(
    model: options.Model,
    gpus: Annotated[int, typer.Option(help="The number of GPUs.")],
    global_batch_size: Annotated[int, _recipe("Sequences in an iteration.")],
    gpu: options.Gpu = None,
    costs: options.Costs = None,
    seq_length: Annotated[
        int | None, _recipe("Tokens in a sequence. By default, the model's longest, up to 4,096.")
    ] = None,
    preset: Annotated[
        str, _recipe("Defaults and assumptions: default, megatron-2022, megatron-2021, rail-only-paper.")
    ] = "default",
    precision: Annotated[str | None, _recipe("Of the layers' GEMMs: bf16 (the default) or fp8.")] = None,
    attention: Annotated[str | None, _recipe("The kernel: flash (the default) or unfused.")] = None,
    dropout: Annotated[
        bool | None, _recipe("In attention and residuals. Off by default.", "--dropout/--no-dropout")
    ] = None,
    overlap: Annotated[
        str | None, _recipe("What hides behind compute: none, all, or some of tp-backward,tp,cp,ep,pp,dp.")
    ] = None,
    grad_reduce_in_bf16: Annotated[bool | None, _recipe("By default, gradients are reduced in 32 bits.")] = None,
    gradient_accumulation_fusion: Annotated[
        bool | None, _recipe("Sum the weights' gradients inside their GEMMs. On by default.")
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None, _recipe("The share of memory that tensors may fill. By default 0.9.")
    ] = None,
    tp: Annotated[int | None, _layout("GPUs that share each matrix.", "--tensor-parallel-size", "-tp")] = None,
    cp: Annotated[int | None, _layout("GPUs that share each sequence.", "--context-parallel-size", "-cp")] = None,
    pp: Annotated[int | None, _layout("Pipeline stages.", "--pipeline-parallel-size", "-pp")] = None,
    dp: Annotated[int | None, _layout("Copies of the pipeline.", "--data-parallel-size", "-dp")] = None,
    ep: Annotated[int | None, _layout("Copies that share the experts.", "--expert-parallel-size", "-ep")] = None,
    interleave: Annotated[int | None, _layout("Chunks of layers on each stage.")] = None,
    micro_batch_size: Annotated[int | None, _layout("Sequences in a micro-batch.")] = None,
    zero_stage: Annotated[
        int | None, _layout("0 to 3. From 1 it shards the optimizer, from 2 gradients, and at 3 weights.")
    ] = None,
    recompute: Annotated[str | None, _layout("Which activations to recompute: none, selective, full.")] = None,
    sequence_parallel: Annotated[bool | None, _layout("Split norms and residuals over TP.")] = None,
    fabric: Annotated[str, _network("The NIC network: rail-only, rail-optimized, clos.")] = "rail-optimized",
    hb_domain_size: Annotated[int | None, _network("GPUs in a high-bandwidth domain, such as an NVLink node.")] = None,
    hb_bandwidth: Annotated[str | None, _network("Inside it, for each GPU and one way, such as 450GB/s.")] = None,
    hb_latency: Annotated[str | None, _network("Of a hop inside it, such as 2us.")] = None,
    nic_bandwidth: Annotated[str | None, _network("For each GPU and one way, such as 400Gb/s.")] = None,
    nic_latency: Annotated[str | None, _network("Of a hop between domains, such as 7us.")] = None,
    radix: Annotated[int | None, _network("Ports of a switch. By default 64.")] = None,
    oversubscription: Annotated[
        float | None, _network("A leaf switch's ports down for each one up. By default 1.")
    ] = None,
    top: Annotated[int, options.output("How many layouts to list.")] = 5,
    report: options.ReportFile = None,
    as_json: options.Json = False,
) -> None:
    """Time one training iteration, in a given layout or in the fastest that fits."""
    settings = dict(locals())  # The options are named as the function's settings.
    del settings["as_json"], settings["report"]
    from jaxsim.training.recipe import overlap_of

    check_outputs([report], inputs=options.files_among(model, gpu, costs))
    if overlap is not None:
        settings["overlap"] = overlap_of(overlap)
    deliver(jaxsim.report.training_report(jaxsim.train(**settings)), as_json, report)
