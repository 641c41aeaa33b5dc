"""Noisy measurements of a simulated server, to try out a calibration where the truth is known."""

import dataclasses

import numpy as np

from jaxsim.fit.observation import Measurement, Requests
from jaxsim.serving import Deployment, simulate
from jaxsim.workload import Workload

# Standard deviations of logarithms: of the whole trial's speed, and of each request's latencies.
_SPEED_NOISE, _TTFT_NOISE, _TPOT_NOISE = 0.005, 0.03, 0.01
_SEND_JITTER_S = 0.002
_STALLED_SHARE, _STALL_S = 0.005, 0.3


def simulated_measurement(server: Deployment, workload: Workload, seed: int) -> Measurement:
    """Simulate one trial with noise.

    It runs a little fast or slow and sends a little late, and its clients see jitter and a few stalls.

    Args:
        server: The deployment that is taken as the truth.
        workload: The requests to send.
        seed: Of the noise.

    Returns:
        Each request's times, for an `Observation`.
    """
    random, count = np.random.default_rng(seed), len(workload)
    speed = random.lognormal(0, _SPEED_NOISE)
    late_s = np.maximum.accumulate(workload.arrival_s + random.exponential(_SEND_JITTER_S, count))
    # Slower steps under the same arrivals are the same steps under faster arrivals, on a stretched clock.
    exact = Requests.of(simulate(server, dataclasses.replace(workload, arrival_s=late_s / speed)))
    sent_s, stalls_s = speed * exact.sent_s, _STALL_S * (random.random(count) < _STALLED_SHARE)
    ttft_s = speed * (exact.first_token_s - exact.sent_s) * random.lognormal(0, _TTFT_NOISE, count) + stalls_s
    finish_s = (
        sent_s + ttft_s + speed * (exact.finish_s - exact.first_token_s) * random.lognormal(0, _TPOT_NOISE, count)
    )
    wait_s = speed * exact.queue_wait_s
    return Measurement.of(Requests(sent_s, sent_s + ttft_s, finish_s, wait_s, exact.output_tokens, np.nanmax(finish_s)))
