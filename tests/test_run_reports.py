"""The plots and the Perfetto trace of a run agree with its statistics."""

import json
from collections import defaultdict

import numpy as np
import pytest

import jaxsim
from jaxsim.report import perfetto, plot_latencies, plot_phases, plot_timeline, write_perfetto
from jaxsim.report.load_plots import mean_count_passed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def result():
    """Some requests queue, and some fail."""
    deployment = jaxsim.deploy("Meta-Llama-3.1-8B", "rtx4090", max_num_seqs=4, max_model_len=450)
    result = jaxsim.simulate(deployment, jaxsim.generate(100, 300, 20, 12.0, range_ratio=0.6))
    assert 0 < result.summary["failed"] < 50
    return result


@pytest.fixture(scope="module")
def events(result, tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "run.json"
    write_perfetto(result, path)
    return json.loads(path.read_text())["traceEvents"]


def test_the_distributions_pass_through_the_summarys_percentiles(result):
    for axes, name in zip(plot_latencies(result).axes, ("ttft", "tpot", "e2el"), strict=True):
        ms, percent = axes.lines[0].get_data()
        for statistic, rank in ("median", 50), ("p90", 90):
            assert np.interp(result.summary[f"{statistic}_{name}_ms"], ms, percent) == pytest.approx(rank, abs=1.5)


def test_the_phases_add_up_to_the_mean_latencies(result):
    for axes, name in zip(plot_phases(result).axes, ("ttft", "e2el"), strict=True):
        of_all_ms = sum(bars[0].get_width() for bars in axes.containers)
        assert of_all_ms == pytest.approx(float(result.summary[f"mean_{name}_ms"]))


def test_counts_are_averaged_over_time():
    assert mean_count_passed(np.array([3.0, 0.5, 0.0, 4.0]), np.array([0.0, 2, 4])) == pytest.approx([1.75, 2.5])


def test_the_timeline_obeys_littles_law(result):
    in_system = sum(area(axes.collections[0]) for axes in plot_timeline(result).axes[:2])
    assert in_system == pytest.approx(np.nansum(result.e2el_s), rel=0.01)


def area(filled):
    x, y = filled.get_paths()[0].vertices.T
    return abs(np.trapezoid(y, x))


def test_slices_nest_and_phases_fill_their_request(result, events):
    lanes = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            lanes[event["tid"]].append(event)
    rows = []
    for lane in lanes.values():
        reached = end = -1
        for event in sorted(lane, key=lambda event: event["ts"]):
            if event["name"] == "request":
                assert reached == end < event["ts"]
                reached, end = event["ts"], event["ts"] + event["dur"]
                rows.append(event["args"]["row"])
                assert end / 1e6 == pytest.approx(float(result.finish_s[rows[-1]]), abs=1e-6)
            else:
                assert event["ts"] == reached
                reached += event["dur"]
        assert reached == end
    rows += [event["args"]["row"] for event in events if event["name"] == "too_long"]
    assert sorted(rows) == list(range(100))


def test_counters_respect_the_engines_limits_and_end_at_zero(result, events):
    series = defaultdict(list)
    for event in events:
        if event["ph"] == "C":
            ((name, value),) = event["args"].items()
            series[name].append(value)
    assert max(series["running"]) == 4
    assert 0 < max(series["percent"]) <= 100 * result.summary["peak_kv_cache_usage"] + 1e-4
    assert {name: (min(values), values[-1]) for name, values in series.items()} == dict.fromkeys(series, (0, 0))


def test_a_run_past_the_limit_is_refused_and_writes_nothing(result, tmp_path, monkeypatch):
    monkeypatch.setattr(perfetto, "MAX_TRACED_REQUESTS", 99)
    with pytest.raises(jaxsim.InputError, match="--num-prompts"):
        write_perfetto(result, tmp_path / "run.json")
    assert not list(tmp_path.iterdir())
