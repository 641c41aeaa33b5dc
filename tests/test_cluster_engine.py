"""Routers, lockstep ranks, pipelines and disaggregation in the compiled loop, against the plain cluster."""

import dataclasses
import random

import numpy as np
import pytest
from plain_cluster import PoolSettings, run_cluster
from test_engine import assert_same_requests, random_case, scheduler_of, workload_of
from toy_cost import ToyCost

from jaxsim.serving import serve
from jaxsim.serving.cluster import Cluster, KvTransfer, Pool, Router, room_for

# Sums of these are exact, so that engines which tie in the plain cluster tie in the compiled one too.
COST = ToyCost(step=2**-6, token=2**-11, context=2**-20, longest=2**-19, pair=2**-17, group_token=2**-12)


def mode(policy="load", several=True, lockstep=False, stages=1, is_async=True):
    return {"policy": policy, "several": several, "lockstep": lockstep, "stages": stages, "is_async": is_async}


MODES = {
    "round robin": [mode("round-robin")],
    "load": [mode(is_async=False)],
    "prefix-aware lockstep": [mode("prefix-aware", lockstep=True)],
    "async pipeline": [mode(several=False, lockstep=True, stages=3)],
    "lockstep pipelines": [mode(lockstep=True, stages=3, is_async=False)],
    "disaggregated": [mode("prefix-aware"), mode(lockstep=True)],
}


def random_cluster(seed, modes):
    rng, kind = random.Random(seed), "shared"
    requests, _ = random_case(seed, kind, True)
    requests = [dataclasses.replace(each, arrival_s=round(each.arrival_s * 2**8) / 2**12 * 4) for each in requests]
    configs = []
    for index, each in enumerate(modes):
        settings = random_case(seed + 10_000 * index, kind, each["is_async"])[1]
        if configs:
            settings = dataclasses.replace(settings, tokens_per_id=configs[0].settings.tokens_per_id)
        front_end = {"front_end_s": rng.choice([0.0, 2**-7]), "front_end_token_s": rng.choice([0.0, 0.0, 2**-10])}
        configs.append(
            PoolSettings(
                settings,
                dataclasses.replace(COST, **front_end),
                engines=rng.choice([2, 3, 8]) if each["several"] else 1,
                ranks=rng.choice([2, 3]) if each["lockstep"] else 1,
                stages=each["stages"],
                policy=each["policy"],
                load_weight_tokens=rng.choice([0.25, 2.0, 16.0]),
                snapshot_s=rng.choice([0.0, 0.125, 1.0]),
            )
        )
    shape = [config.engines * config.ranks for config in configs]
    tables = np.random.default_rng(seed).integers(0, 4, (3, *shape)) * 2.0 ** rng.choice([-14, -9, -6])
    return requests, configs, tables if len(configs) > 1 else None


def cluster_of(configs, tables):
    pools = tuple(
        Pool(
            each.cost,
            scheduler_of(each.settings),
            each.engines,
            each.ranks,
            Router(each.policy, each.load_weight_tokens, each.snapshot_s),
            each.stages,
            room_for(each.engines, each.ranks),
        )
        for each in configs
    )
    return Cluster(pools, None if tables is None else KvTransfer(*tables))


def check(seed, modes):
    requests, configs, tables = random_cluster(seed, modes)
    plain = run_cluster(requests, configs, None if tables is None else lambda *pair: tables[:, *pair])
    result = serve(cluster_of(configs, tables), workload_of(requests, configs[-1].settings))
    assert [ranks.tolist() for ranks in result._ranks()] == plain.ranks
    assert_same_requests(result, plain)
    for use, peaks in zip(result.use, plain.peaks, strict=True):
        assert use.peak_blocks.tolist()[: len(peaks)] == peaks
        assert set(use.free_blocks.tolist()) == {int(use.usable_blocks)}  # Every block came back.
    served = [request for request, failure in zip(requests, plain.failure, strict=True) if failure is None]
    assert result.summary["completed"] == len(served)
    assert len(plain.gaps_s) + len(served) == result.summary["total_output_tokens"]
    return plain


@pytest.mark.parametrize("name", MODES)
def test_random_small_clusters_match_the_plain_cluster(name):
    runs = [check(seed, MODES[name]) for seed in range(150)]
    assert sum(sum(run.preemptions) for run in runs) > 50
    assert sum(sum(run.cached_tokens) for run in runs) > 1000
