"""A model, a recipe and a cluster."""

import dataclasses
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float

from jaxsim.costs import Costs, load_costs
from jaxsim.errors import InputError
from jaxsim.module import Module
from jaxsim.specs import Gpu, ModelShape, load_gpu, load_model
from jaxsim.step import Hardware, hardware_of
from jaxsim.topology import Fabric, make_fabric
from jaxsim.topology.link import as_float
from jaxsim.training.assumptions import PRESETS, Assumptions
from jaxsim.training.recipe import Recipe, check_choice, check_count
from jaxsim.training.scale import TrainingScale, builtin_scale

_USUAL_SEQ_LENGTH = 4096


class Job(Module):
    """Build it with `training_job`. Every float in it can be differentiated."""

    model: ModelShape = eqx.field(static=True)
    recipe: Recipe = eqx.field(static=True)
    gpus: int = eqx.field(static=True)
    assumptions: Assumptions = eqx.field(static=True)
    preset_layout: tuple[tuple[str, Any], ...] = eqx.field(static=True)
    hardware: Hardware
    fabric: Fabric
    scale: TrainingScale

    @property
    def tokens(self) -> int:
        """In an iteration."""
        return self.recipe.global_batch_size * self.recipe.seq_length

    @property
    def peak_flops_per_s(self) -> Float[Array, ""]:
        return self.hardware.flops_per_s[self.recipe.precision]

    @property
    def memory_limit_bytes(self) -> float:
        return self.hardware.gpu.memory_bytes * self.recipe.gpu_memory_utilization

    def replace(self, **numbers: Any) -> "Job":
        """With other numbers in its fabric, which may be traced and are not checked.

        They are `hb_domain_size`, `oversubscription`, `hb_bandwidth` and `nic_bandwidth`, in bytes per second.
        """
        places = {
            "hb_domain_size": lambda job: job.fabric.hb_domain_size,
            "oversubscription": lambda job: job.fabric.oversubscription,
            "hb_bandwidth": lambda job: job.fabric.hb.bandwidth_bytes_per_s,
            "nic_bandwidth": lambda job: job.fabric.nic.bandwidth_bytes_per_s,
        }
        for name in numbers:
            check_choice("Replacing", name, tuple(places))
        values = [as_float(value) for value in numbers.values()]
        return eqx.tree_at(lambda job: [places[name](job) for name in numbers], self, values)


def training_job(
    model: str | Path | ModelShape,
    gpu: str | Path | Gpu | None,
    gpus: int,
    global_batch_size: int,
    *,
    costs: str | Path | Costs | None = None,
    preset: str = "default",
    scale: TrainingScale | None = None,
    fabric: str = "rail-optimized",
    **settings: Any,
) -> Job:
    """`settings` are the fields of `Recipe` and the options of `make_fabric`; one that is None keeps its default.

    The sequence length defaults to the model's longest, up to 4,096. A checkpoint's quantisation is ignored. With
    `costs`, `gpu` is None: they give the GPU, any refitted pack, and what `calibrate` made of training runs.
    """
    check_count("--gpus", gpus)
    check_choice("--preset", preset, tuple(PRESETS))
    assumptions, recipe_defaults, layout = PRESETS[preset]
    model = model if isinstance(model, ModelShape) else load_model(model)
    costs = load_costs(costs) if isinstance(costs, str | Path) else costs
    if (gpu is None) == (costs is None):
        raise InputError("Give either a GPU or its spec sheet (--gpu), or a cost file (--costs), which names its own.")
    gpu = costs.gpu if costs else gpu if isinstance(gpu, Gpu) else load_gpu(str(gpu))
    scale = scale or (TrainingScale() if assumptions.flat_efficiency else builtin_scale())

    given = {name: value for name, value in settings.items() if value is not None}
    own = {field.name: given.pop(field.name) for field in dataclasses.fields(Recipe) if field.name in given}
    defaults: dict[str, Any] = {"seq_length": min(model.max_model_len, _USUAL_SEQ_LENGTH)} | recipe_defaults
    recipe = Recipe(global_batch_size, **(defaults | own))
    _check_gpu(gpu, recipe)

    hardware = hardware_of(gpu, costs.pack if costs else None)
    given.setdefault("pack", hardware.source)
    network = make_fabric(gpu, gpus, kind=fabric, **given)
    return Job(
        dataclasses.replace(model.in_precision(recipe.precision), kv_precision="bf16"),
        recipe,
        gpus,
        assumptions,
        tuple(layout.items()),
        jax.device_get(hardware),  # On the host, a pack compiles nothing.
        network.idealized() if assumptions.ideal_collectives else network,
        scale.times(costs.training) if costs else scale,
    )


def _check_gpu(gpu: Gpu, recipe: Recipe) -> None:
    if not gpu.has_spec_sheet:
        raise InputError(f"Training needs the FLOP/s and memory bandwidth of {gpu.name}. Give its spec sheet as --gpu.")
    if recipe.precision == "fp8" and not gpu.fp8_flops_per_s:
        raise InputError(f"{gpu.name} has no FP8 arithmetic. Choose --precision bf16, or another --gpu.")
