"""A reconstruction of the Rail-only paper (Wang et al., arXiv 2307.12169): its tables, and plots of its experiments.

    python examples/rail_only_paper.py [FOLDER]    # Plots need matplotlib, and go to FOLDER.

The paper's equations and most of its settings were not available, so all experiments share one set of assumptions:
the preset `rail-only-paper`, GPUs of 989 TFLOP/s and 96 GB, 65,536 of them, and 4,096 sequences a batch.
"""

import dataclasses
import functools
import sys
from pathlib import Path

import numpy as np

from jaxsim.specs import ModelShape, load_gpu
from jaxsim.topology import Group, bill_of_materials, collective_s, make_fabric
from jaxsim.training import RECOMPUTE, Layout, iteration_traffic, train, training_job

PRESET = "rail-only-paper"
GPU = dataclasses.replace(load_gpu("h100"), memory_bytes=96 * 10**9)
GPUS, BATCH_GPUS = 65536, 32768
DOMAINS = (8, 256)
HB_TBPS, NIC_GBPS = (2.4, 4.8, 9.6), (100, 200, 400)
BATCHES = (256, 512, 1024, 2048, 4096)

# Narayanan et al.'s runs: the global batch size, and the layout.
MEGATRON_RUNS = {
    "GPT-146B": (2304, Layout(tp=8, pp=8, dp=24, micro_batch_size=2, interleave=2)),
    "GPT-310B": (2160, Layout(tp=8, pp=16, dp=15, interleave=2)),
    "GPT-530B": (2520, Layout(tp=8, pp=35, dp=9, interleave=3)),
    "GPT-1T": (3072, Layout(tp=8, pp=64, dp=6)),
}
# In percent, as summaries of the paper report them.
PAPER = {
    "K = 256 slower than one domain": 0.9,
    "HB gain, K = 8": 8.0,
    "HB gain, K = 256": 13.3,
    "NIC gain, K = 8": 35.9,
    "NIC gain, K = 256": 8.0,
    "speed of one domain, K = 256, batch 256": 95,
    "speed of one domain, K = 256, batch 4096": 99,
}
PAPER_ALL_TO_ALL = {"a100": 8.2, "h100": 11.2}


@functools.cache
def best_s(domain, hb_tbps=3.6, nic_gbps=400, batch=4096, gpus=GPUS, model="GPT-1T") -> float:
    """The fastest layout's iteration time, in seconds."""
    links = {"hb_bandwidth": f"{hb_tbps}Tb/s", "nic_bandwidth": f"{nic_gbps}Gb/s"}
    return train(model, GPU, gpus, batch, preset=PRESET, fabric="rail-only", hb_domain_size=domain, **links).time_s


def bandwidth_grid_s(domain: int) -> np.ndarray:
    return np.array([[best_s(domain, hb, nic) for nic in NIC_GBPS] for hb in HB_TBPS])


def relative_speed(domain: int, batch: int) -> float:
    """The speed of training, in percent of that with all GPUs in one domain."""
    ideal_s, time_s = (best_s(size, batch=batch, gpus=BATCH_GPUS) for size in (BATCH_GPUS, domain))
    return 100 * ideal_s / time_s


def sensitivities() -> dict[str, float]:
    """Our figures for `PAPER`. A gain is from a link's slowest to its fastest, averaged over the other's speeds."""
    grids_s = [bandwidth_grid_s(domain) for domain in DOMAINS]
    ours = [
        100 * (best_s(256) / best_s(GPUS) - 1),
        *(100 * np.mean(1 - grid_s[-1] / grid_s[0]) for grid_s in grids_s),
        *(100 * np.mean(1 - grid_s[:, -1] / grid_s[:, 0]) for grid_s in grids_s),
        *(relative_speed(256, batch) for batch in (BATCHES[0], BATCHES[-1])),
    ]
    return dict(zip(PAPER, ours, strict=True))


def megatron_traffic(model: str):
    batch, layout = MEGATRON_RUNS[model]
    job = training_job(model, "a100", layout.tp * layout.pp * layout.dp, batch, preset=PRESET)
    return iteration_traffic(job, layout._replace(recompute=RECOMPUTE.index("selective"), sequence_parallel=1))


def moe_traffic():
    """Our own setting: GPT-1.3B with 128 experts in every second layer, on as many GPUs."""
    model = ModelShape(
        "MoE-1.3B",
        layers=24,
        hidden_size=2048,
        heads=16,
        kv_heads=16,
        head_dim=128,
        intermediate_size=8192,
        vocab_size=51200,
        max_model_len=2048,
        experts=128,
        experts_per_token=1,
        gated_mlp=False,
        dense_layers=12,
        dense_intermediate_size=8192,
    )
    job = training_job(model, "a100", 128, 512, preset=PRESET)
    return iteration_traffic(job, Layout(dp=128, ep=128, micro_batch_size=4))


def all_to_all_overhead(gpu: str, domains, domain: int = 8):
    """How much longer an all-to-all takes on a rail-only network than on a rail-optimized one, in percent."""
    gpus = domain * int(np.max(domains))
    fabrics = (make_fabric(gpu, gpus, kind=kind, hb_domain_size=domain) for kind in ("rail-only", "rail-optimized"))
    only_s, optimized_s = (collective_s(f.idealized(), "all_to_all", 2**30, Group(domain, domains)) for f in fabrics)
    return 100 * (only_s / optimized_s - 1)


def bills() -> dict[tuple[int, int], list]:
    """The bills of a rail-optimized and a rail-only network, by GPUs and radix."""
    return {
        (gpus, radix): [
            bill_of_materials(make_fabric(GPU, gpus, kind=kind, hb_domain_size=256, radix=radix))
            for kind in ("rail-optimized", "rail-only")
        ]
        for gpus in (32768, 65536)
        for radix in (64, 128, 256)
    }


def print_tables() -> None:
    print("A reconstruction, in percent: ours, then the paper's")
    for name, ours in sensitivities().items():
        print(f"  {name:42}{ours:6.1f}{PAPER[name]:6.1f}")
    for gpu, theirs in PAPER_ALL_TO_ALL.items():
        print(f"  {f'all-to-all overhead, 8 x 8 {gpu}':42}{all_to_all_overhead(gpu, 8):6.1f}{theirs:6.1f}")
    print("Traffic (the paper: TP is over 75% of bytes, and over 99% of pairs are idle)")
    for name, traffic in ({model: megatron_traffic(model) for model in MEGATRON_RUNS} | {"MoE": moe_traffic()}).items():
        shares = ", ".join(f"{label.upper()} {share:.1%}" for label, share in traffic.shares().items())
        print(f"  {name:9}{shares}; {traffic.idle_share():.2%} of pairs idle")
    print("Rail-optimized / rail-only, K = 256 (the paper: 38-77% of cost and 37-75% of power saved)")
    for (gpus, radix), (full, only) in bills().items():
        print(
            f"  {gpus} GPUs, radix {radix:3}: {full.switches:4.0f} / {only.switches:4.0f} switches, "
            f"{full.transceivers:.0f} / {only.transceivers:6.0f} transceivers, "
            f"${full.cost_usd / 1e6:.0f}M / ${only.cost_usd / 1e6:3.0f}M ({1 - only.cost_usd / full.cost_usd:.1%}), "
            f"{full.power_w / 1e6:.2f} / {only.power_w / 1e6:.2f} MW ({1 - only.power_w / full.power_w:.1%})"
        )


def plot_traffic(figure, axes) -> None:
    dense, moe = megatron_traffic("GPT-1T"), moe_traffic()
    matrix = dense.heat_map(dense.gpus)
    panels = {
        "GPT-1T: 3,072 GPUs, in blocks of 48": (dense.heat_map(64), dense.gpus),
        "GPT-1T: the first two stages": (matrix[:96, :96], 96),
        "MoE-1.3B: all-to-all reaches every pair": (moe.heat_map(moe.gpus), moe.gpus),
    }
    for panel, (title, (sent_bytes, gpus)) in zip(axes, panels.items(), strict=True):
        image = panel.imshow(np.ma.masked_equal(sent_bytes / 1e9, 0), norm="log", extent=(0, gpus, gpus, 0))
        figure.colorbar(image, ax=panel, label="GB an iteration (white: none)", shrink=0.8)
        panel.set(title=title, xlabel="receiving GPU", ylabel="sending GPU")


def plot_experiments(_, axes) -> None:
    by_domain, by_hb, by_nic, by_batch, by_rail, by_bill = axes
    sizes = [2**power for power in range(0, 17)]
    for model, batch in (("GPT-1T", 4096), ("GPT-146B", 1024)):
        times_s = np.array([best_s(size, batch=batch, model=model) for size in sizes])
        by_domain.plot(sizes, times_s / times_s[-1], "o-", label=f"{model}, batch {batch}")
    by_domain.set_xscale("log", base=2)
    by_domain.set(title="HB-domain size", xlabel="K", ylabel="time over that with one domain")

    for domain in DOMAINS:
        grid_s, label = bandwidth_grid_s(domain), f"K = {domain}"
        by_hb.plot(HB_TBPS, grid_s.mean(axis=1), "o-", label=label)
        by_nic.plot(NIC_GBPS, grid_s.mean(axis=0), "o-", label=label)
        by_batch.semilogx(BATCHES, [relative_speed(domain, batch) for batch in BATCHES], "o-", label=label)
    by_hb.set(title="HB bandwidth, GPT-1T", xlabel="Tb/s", ylabel="s, mean over NIC bandwidths", xticks=HB_TBPS, ylim=0)
    by_nic.set(
        title="NIC bandwidth, GPT-1T", xlabel="Gb/s", ylabel="s, mean over HB bandwidths", xticks=NIC_GBPS, ylim=0
    )
    by_batch.plot([BATCHES[0], BATCHES[-1]], list(PAPER.values())[-2:], "kx", label="the paper, K = 256")
    by_batch.set_xticks(BATCHES, BATCHES)
    by_batch.minorticks_off()
    by_batch.set(title="Batch size, GPT-1T on 32,768 GPUs", xlabel="sequences", ylabel="% of one domain's speed")

    domains = 2 ** np.arange(1, 13)
    for gpu in PAPER_ALL_TO_ALL:
        by_rail.semilogx(domains, all_to_all_overhead(gpu, domains), "o-", label=f"DGX {gpu.upper()}", base=2)
    by_rail.hlines(list(PAPER_ALL_TO_ALL.values()), domains[0], domains[-1], "k", "dotted", label="the paper")
    by_rail.set(
        title="MoE all-to-all on rail-only", xlabel="domains of 8", ylabel="% slower than rail-optimized", ylim=0
    )

    pairs = bills()
    names = [f"{gpus // 1024}K\n{radix}" for gpus, radix in pairs]
    for index, kind in enumerate(("rail-optimized", "rail-only")):
        costs = [pair[index].cost_usd / 1e6 for pair in pairs.values()]
        by_bill.bar(names, costs, width=0.8 * index - 0.4, align="edge", label=kind)
    by_bill.set(title="Network cost, K = 256", xlabel="GPUs and switch radix", ylabel="$M")
    for panel in axes:
        panel.legend()


def plot(folder: Path) -> None:
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    for name, draw, rows in (("traffic", plot_traffic, 1), ("experiments", plot_experiments, 2)):
        figure = Figure(figsize=(13, 3.8 * rows), layout="constrained")
        figure.suptitle("A reconstruction of the Rail-only paper")
        draw(figure, figure.subplots(rows, 3).ravel())
        figure.savefig(folder / f"rail_only_{name}.png", dpi=90)


if __name__ == "__main__":
    print_tables()
    if len(sys.argv) > 1:
        plot(Path(sys.argv[1]))
