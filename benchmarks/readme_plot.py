"""Draws docs/overview.png: real vLLM runs beside their predictions, and a latency's response with its gradients."""

import argparse
from pathlib import Path

import jax
import numpy as np
from serving_accuracy import STATED_LINK, TWO_GPU_RUN

import jaxsim
from jaxsim.report import charts

RUNS = {
    "rtx4090-llama-3.1-8b": "Llama 8B, RTX 4090",
    "rtxpro6000-llama-3.1-8b": "Llama 8B, RTX PRO 6000",
    TWO_GPU_RUN: "Qwen3 MoE, 2 of those",
}
TOP_RATES = {"h100": 9.0, "b200": 16.5}
SHARES = np.linspace(0, 1, 151)


def draw_runs(axes, data: Path) -> None:
    for (name, label), color in zip(RUNS.items(), charts.COLORS, strict=False):
        link = STATED_LINK if name == TWO_GPU_RUN else {}
        (run,) = jaxsim.validate(data / "serving_runs" / name, **link).distributions
        measured_s, predicted_s = (np.quantile(side["e2el"], SHARES) for side in (run.measured_s, run.predicted_s))
        axes.plot(measured_s, 100 * SHARES, color=color, linewidth=5, alpha=0.35, label=label)
        axes.plot(predicted_s, 100 * SHARES, color=color, linewidth=1.2)
    axes.set(
        title="Real vLLM (wide) and jaxsim (thin)", xlabel="end-to-end latency, s", ylabel="% of requests", xscale="log"
    )
    axes.set_xlim(right=250)
    charts.legend(axes, loc="lower right", handlelength=1)


def draw_response(axes) -> None:
    workload = jaxsim.generate(4000, input_len=1024, output_len=256, request_rate=1.0, range_ratio=0.8)

    @jax.jit
    @jax.value_and_grad
    def p99_tpot_ms(rate, deployment):
        return jaxsim.simulate(deployment, workload.at_rate(rate)).summary["p99_tpot_ms"]

    for (gpu, top_rate), color in zip(TOP_RATES.items(), charts.COLORS, strict=False):
        deployment = jaxsim.deploy("Meta-Llama-3.1-70B", gpu, tensor_parallel_size=4)
        rates = np.linspace(0.5, top_rate, 25)
        values_ms, slopes = np.array([p99_tpot_ms(rate, deployment) for rate in rates]).T
        axes.plot(rates, values_ms, color=color, linewidth=2, label=f"4 {gpu.upper()}")
        for index in 10, 21:
            reach = 0.14 * top_rate * np.array([-1, 1])
            axes.plot(rates[index] + reach, values_ms[index] + slopes[index] * reach, color="black", linewidth=0.9)
            axes.plot(rates[index], values_ms[index], "o", color="black", markersize=3.5)
    axes.plot([], [], "o-", color="black", linewidth=0.9, markersize=3.5, label="jax.grad")
    axes.set(title="Llama 70B, simulated, with gradients", xlabel="requests a second", ylabel="p99 TPOT, ms")
    axes.set(xlim=0, ylim=0)
    charts.legend(axes, loc="upper left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds serving_runs/")
    figure, (runs, response) = charts.panels(2, height=3.2, width=9.0)
    draw_runs(runs, parser.parse_args().data)
    draw_response(response)
    charts.finished(figure).savefig(Path(__file__).parents[1] / "docs" / "overview.png", dpi=120)


if __name__ == "__main__":
    main()
