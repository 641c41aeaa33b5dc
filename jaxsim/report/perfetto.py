"""A run as a Chrome JSON trace, for ui.perfetto.dev.

Perfetto needs the slices of a thread to nest, so each request gets a lane that no other uses meanwhile. Times are whole
microseconds, so that rounding never makes a slice outlast its parent.
"""

import heapq
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxsim.errors import InputError
from jaxsim.files import write_whole
from jaxsim.report.requests import Phases, Served, Span, served_of
from jaxsim.serving import Failure, Result

MAX_TRACED_REQUESTS = 250_000  # About 200 MB.

_DETAILS = ("prompt_tokens", "output_tokens", "cached_tokens", "preemptions")


def check_traceable(requests: int) -> None:
    """Refuse a run of too many requests for a trace. Call it before simulating."""
    if requests > MAX_TRACED_REQUESTS:
        raise InputError(
            f"A Perfetto trace holds up to {MAX_TRACED_REQUESTS:,} requests, and this run has {requests:,}. "
            "Simulate fewer, with --num-prompts."
        )


def write_perfetto(result: Result, path: str | Path) -> None:
    """Write a run as a Chrome JSON trace, which ui.perfetto.dev opens.

    Each replica is a process, with its requests' phases as slices, and counters of its queue and its KV use.

    Args:
        result: One run of up to 250,000 requests, as `jaxsim.simulate` returns it.
        path: The file to write.
    """
    check_traceable(len(result.failure))
    served = served_of(result)
    events: list[str] = []
    # Thread ids are shared by all processes, and the one equal to a process's id is shown as its main thread.
    next_id = 1
    pools = ("replica",) if len(result.ranks) == 1 else ("prefill replica", "decode replica")
    for pool, (name, ranks) in enumerate(zip(pools, result.ranks, strict=True)):
        replica_of = np.zeros_like(served.row) if ranks is None else np.asarray(ranks)[served.row]
        for replica in np.unique(replica_of).tolist():
            own, pid = served.take(np.flatnonzero(replica_of == replica)), next_id
            phases = own.phases_by_pool()[pool]
            waiting, *_, last = phases.values()  # In each pool a request waits, and then it runs.
            came_s, started_s, left_s = waiting.start_s, waiting.end_s, last.end_s
            lanes = _lanes(_microseconds(came_s), _microseconds(left_s))
            lane_count = int(lanes.max()) + 1
            next_id += 1 + lane_count
            events += _names(pid, f"{name} {replica}", lane_count)
            stays = {"request": Span(came_s, left_s)} | phases
            events += _slices(stays, pid, pid + 1 + lanes, _details(result, own.row))
            events += _counter(pid, "requests", "waiting", *_occupancy(came_s, started_s))
            changes_us, running = _occupancy(started_s, left_s)
            events += _counter(pid, "requests", "running", changes_us, running)
            if "decode" in phases:
                times_us, blocks = _blocks_in_use(own, idle_us=changes_us[running == 0])
                events += _counter(pid, "KV use", "percent", times_us, 100 * blocks / int(result.usable_blocks))
    events += _failures(result, next_id)
    write_whole(path, '{"displayTimeUnit":"ms","traceEvents":[\n' + ",\n".join(events) + "\n]}\n")


def _microseconds(times_s: np.ndarray) -> np.ndarray:
    return np.round(times_s * 1e6).astype(np.int64)


def _lanes(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For each interval, the lowest lane that is free at its start."""
    lanes = np.empty(len(starts), int)
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    order = np.argsort(starts, kind="stable")
    for index, start, end in zip(order.tolist(), starts[order].tolist(), ends[order].tolist(), strict=True):
        while busy and busy[0][0] < start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lanes[index] = lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (end, lane))
    return lanes


def _names(pid: int, name: str, lanes: int) -> Iterator[str]:
    """The events that name a process and its threads."""
    yield json.dumps({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
    for lane in range(lanes):
        yield f'{{"ph":"M","name":"thread_name","pid":{pid},"tid":{pid + 1 + lane},"args":{{"name":"lane"}}}}'


def _details(result: Result, rows: np.ndarray) -> dict[str, np.ndarray]:
    return {"row": rows} | {name: np.asarray(getattr(result, name))[rows] for name in _DETAILS}


def _slices(spans: Phases, pid: int, tids: np.ndarray, details: dict[str, np.ndarray]) -> Iterator[str]:
    """The events of each request's spans.

    The first span is the parent, and has the `details`. It is written first, which settles slices that start together.
    """
    for name, span in spans.items():
        start_us, end_us = _microseconds(span.start_s), _microseconds(span.end_s)
        arguments = ',"args":{' + ",".join(f'"{key}":%d' for key in details) + "}" if details else ""
        event = f'{{"ph":"X","cat":"request","pid":{pid},"tid":%d,"ts":%d,"dur":%d,"name":"{name}"{arguments}}}'
        columns = tids, start_us, end_us - start_us, *details.values()
        shown = slice(None) if details else end_us > start_us  # A phase that took no time is left out.
        yield from _formatted(event, *(column[shown] for column in columns))
        details = {}


def _counter(pid: int, name: str, series: str, times_us: np.ndarray, values: np.ndarray) -> Iterator[str]:
    return _formatted(f'{{"ph":"C","pid":{pid},"ts":%d,"name":"{name}","args":{{"{series}":%.6g}}}}', times_us, values)


def _blocks_in_use(served: Served, idle_us: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Times, and the KV blocks in use at each: sampled at first and last tokens, and 0 when the replica goes idle."""
    sampled_us = _microseconds(np.stack([served.first_token_s, served.finish_s], axis=-1).ravel())
    times_us, first = np.unique(np.concatenate([idle_us, sampled_us]), return_index=True)
    return times_us, np.concatenate([np.zeros_like(idle_us), served.blocks.ravel()])[first]


def _occupancy(starts_s: np.ndarray, ends_s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each time at which an interval starts or ends, and how many are open from then."""
    times_us, place = np.unique(_microseconds(np.concatenate([starts_s, ends_s])), return_inverse=True)
    return times_us, np.bincount(place, np.repeat([1, -1], len(starts_s))).cumsum()


def _failures(result: Result, pid: int) -> Iterator[str]:
    """The events of a process that marks each failed request's arrival."""
    failure, arrival_s = np.asarray(result.failure), np.nan_to_num(result.arrival_s, posinf=0.0)
    if failure.any():
        yield from _names(pid, "failed requests", lanes=1)
    for cause in filter(None, Failure):
        rows = np.flatnonzero(failure == cause)
        mark = f'{{"ph":"i","s":"t","pid":{pid},"tid":{pid + 1},"ts":%d,"name":"{cause.reason}","args":{{"row":%d}}}}'
        yield from _formatted(mark, _microseconds(arrival_s[rows]), rows)


def _formatted(template: str, *columns: np.ndarray) -> Iterator[str]:
    """An event for each row. It is several times as fast as a dictionary and `json.dumps` for each."""
    return (template % row for row in zip(*(column.tolist() for column in columns), strict=True))
