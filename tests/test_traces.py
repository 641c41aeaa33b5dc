"""Trace files give the clean file's requests however they were saved, or a message that names the cause."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from jaxsim.errors import InputError, InputNote
from jaxsim.workload import generate, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-03-13 00:00:01.2500001,1200,30\n2024-03-12 23:59:59.5000000,7,0\n"
BURSTGPT = """Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,472,18,490,Conversation log
45,ChatGPT,1087,0,1087,API log
118,GPT-4,417,276,693,Conversation log
"""
BENCH = {"request_rate": 2.0, "input_lens": [10, 20, 30], "output_lens": [1, 0, 3]}


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "trace").write_bytes(text.encode())
        return read_trace(tmp_path / "trace", **options)

    return write_and_read


def columns(workload):
    return workload.arrival_s.tolist(), workload.prompt_tokens.tolist(), workload.output_tokens.tolist()


def dated(*stamps):
    return HEADER + "".join(f'"{stamp}",5,5\n' for stamp in stamps)


def jsonl(*changes):
    return "".join(
        json.dumps({"timestamp": 0, "input_length": 40, "output_length": 3} | change) + "\n" for change in changes
    )


def with_ids(*lengths_and_counts):
    """Prompts that share only their first id, so the tree shows the block size."""
    return jsonl(
        *(
            {"input_length": tokens, "hash_ids": [0] + [row + 1] * (count - 1)}
            for row, (tokens, count) in enumerate(lengths_and_counts)
        )
    )


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n").strip(),
        AZURE.replace(",", ";").replace(".", ",").replace("1200", "1 200,0"),
        AZURE.replace(",", "\t"),
        AZURE.replace(",", ", ").replace("1200", '"1,200"'),
        AZURE.replace(HEADER, ' timestamp ,"Context Tokens",generated_tokens\n'),
        "Requests, March 2024\n\n" + AZURE.replace("\n", "\n,,\n\n"),
        AZURE.replace("\n", ",\n"),
        "GeneratedTokens,Note,TIMESTAMP,ContextTokens\n30,,2024-03-13 00:00:01.2500001,1200\n"
        '0,"a, b",2024-03-12 23:59:59.5,7\n',
    ],
)
def test_azure_rows_keep_their_order_and_count_from_the_earliest(read, text):
    assert columns(read(text)) == ([1.7500001, 0], [1200, 7], [30, 0])


@pytest.mark.parametrize(
    "stamps",
    [
        ("2024-03-01T23:59:59.5Z", "2024-03-02T00:00:01Z"),
        ("2024-03-31 01:59:59.5+01:00", "2024-03-31 03:00:01+02:00"),
        ("2024/03/01 23:59:59.5", "2024/03/02 0:00:01"),
        ("3/12/2024 11:59:59.5 PM", "3/13/2024 12:00:01 AM"),
        ("12.03.2024 23:59:59,5", "13.03.2024 00:00:01"),
        ("Mar 1, 2024 23:59:59.5", "2 March 2024 00:00:01"),
        ("01/02/2024 10:59:59.5", "01/02/2024 11:00:01"),  # Either reading gives the same gap.
    ],
)
def test_dates_may_be_spelled_in_other_ways(read, stamps):
    assert read(dated(*stamps)).arrival_s.tolist() == [0, 1.5]


def test_a_week_later_the_seventh_decimal_still_counts(read):
    workload = read(dated("2024-03-01 00:00:00.0000001", "2024-03-08 00:00:00.0000004"))
    assert workload.arrival_s[1] == pytest.approx(604800.0000003, rel=0, abs=1e-9)


@pytest.mark.parametrize(
    ("timestamps", "arrival_s"),
    [([2500, 46.5], [2.5, 0.0465]), ([1_700_000_002_500, 1_700_000_000_000], [2.5, 0]), (["250", 0], [0.25, 0])],
)
def test_mooncake_times_are_milliseconds_kept_as_they_are_unless_they_are_dates(read, timestamps, arrival_s):
    rows = ({"timestamp": timestamp, "hash_ids": [number]} for number, timestamp in enumerate(timestamps))
    workload = read("\ufeff# A note.\n\n" + jsonl(*rows), block_size=512)
    assert columns(workload) == (arrival_s, [40, 40], [3, 3])
    assert workload.send_order.tolist() == [1, 0]


@pytest.mark.parametrize(("last", "more"), [(2.5, {}), (2500, {}), (2.5, {"hash_ids": [1]})])
def test_mooncakes_three_names_alone_do_not_give_the_unit(read, last, more):
    text = jsonl(more, {"timestamp": last} | more)
    with pytest.raises(InputError, match=r"what unit timestamp is.*--trace-time-unit"):
        read(text, block_size=512 if more else None)
    assert read(text, block_size=512 if more else None, time_unit="s").arrival_s.tolist() == [0, last]


def test_a_unix_time_gives_the_unit(read):
    assert read(jsonl({"timestamp": 1.75e9}, {"timestamp": 1.75e9 + 2.5})).arrival_s.tolist() == [0, 2.5]


def test_guidellms_trace_is_not_taken_for_milliseconds(shared_data):
    with pytest.raises(InputError, match="--trace-time-unit"):
        read_trace(shared_data / "failing/seconds_trace.jsonl")
    assert read_trace(shared_data / "failing/seconds_trace.jsonl", time_unit="s").arrival_s[0] == 0.196


@pytest.mark.parametrize(
    ("prompts", "option", "block_size"),
    [
        ([(100, 1), (101, 2), (200, 2)], None, 100),
        ([(600, 2), (1500, 3)], None, 512),
        ([(33, 2), (33, 2)], 20, 20),
        ([(40, 2), (64, 4)], 16, 16),
    ],
)
def test_the_block_size_follows_from_the_number_of_ids(read, prompts, option, block_size):
    assert read(with_ids(*prompts), block_size=option).prefixes.end_tokens[-1] == block_size


def test_bailian_times_are_seconds_and_an_id_counts_only_after_the_same_ids(read):
    turn = {"chat_id": 1, "parent_chat_id": -1, "input_length": 48}
    lists = [[1, 2, 3], [1, 9, 3], [2, 3, 1]]
    workload = read(jsonl(*(turn | {"timestamp": 1.5 * row, "hash_ids": ids} for row, ids in enumerate(lists))))
    assert workload.arrival_s.tolist() == [0, 1.5, 3]
    assert workload.prefixes.end_tokens[workload.prefixes.leaf].tolist() == [16, 16, 0]


def test_burstgpt_failures_are_left_out_and_counted(read):
    with pytest.warns(InputNote, match="Left out 1 of the 3 rows .* failed") as notes:
        assert columns(read(BURSTGPT)) == ([5, 118], [472, 417], [18, 276])
    assert list(notes[0].message.left_out.values()) == [1]


@pytest.mark.parametrize("ids", [('"[1, 2, 3]"', '"[1, 2, 3, 7]"'), ("1|2|3", "1|2|3|7")])
def test_vidur_times_are_seconds_and_its_ids_may_cover_the_output(read, ids):
    header = "arrived_at,num_prefill_tokens,num_decode_tokens,block_hash_ids,block_size\n"
    workload = read(header + "0.5,20,25,{},16\n2,60,1,{},16\n".format(*ids))
    assert columns(workload) == ([0.5, 2], [20, 60], [25, 1])
    assert workload.prefixes.end_tokens[workload.prefixes.leaf].tolist() == [20, 20]


@pytest.mark.parametrize(
    ("more", "arrival_s", "places"),
    [
        ({"start_times": [900.5, 0, 902]}, [0, 1.5], 0),
        ({}, generate(3, 1, 1, request_rate=2).arrival_s[[0, 2]].tolist(), 0),
        ({"start_times": [900.5, 901, 902], "request_rate": "inf", "max_concurrency": 2}, [0, 0], 2),
    ],
)
def test_a_benchmark_is_replayed_at_its_own_times_or_else_its_own_rate(tmp_path, more, arrival_s, places):
    (tmp_path / "result.json").write_text(json.dumps(BENCH | more, indent=1))
    with pytest.warns(InputNote) as notes:
        workload = read_trace(tmp_path / "result.json")
    assert columns(workload) == (arrival_s, [10, 30], [1, 3])
    assert (workload.max_concurrency, list(notes[-1].message.left_out.values())) == (places, [1])


@pytest.mark.parametrize(
    ("name", "times", "unit"),
    [
        ("when", [1500, 0], "ms"),
        ("when (ms)", [1500, 0], None),
        ("whenUs", [1_700_000_001_500_000, 1_700_000_000_000_000], None),
        ("when", pd.to_datetime(["2024-03-01 10:00:01.5", "2024-03-01 10:00:00.0"], utc=True), None),
        ("when", pd.to_timedelta([1.5, 0], "s"), None),
    ],
)
def test_a_frame_and_its_parquet_file_are_read_by_the_names_given(tmp_path, name, times, unit):
    frame = pd.DataFrame({name: times, "a": [32, 40], "b": [3.0, 4.0], "h": [[2**63, 1], [2**63, 2, 3]]})
    frame["h"] = frame.h.map(lambda ids: np.array(ids, np.uint64))
    frame.to_parquet(tmp_path / "trace.parquet")
    for source in (frame, frame.set_index(name), tmp_path / "trace.parquet"):
        workload = read_trace(source, columns={"time": name, "input": "A", "output": "b", "ids": "h"}, time_unit=unit)
        assert columns(workload) == ([1.5, 0], [32, 40], [3, 4])
        assert workload.prefixes.end_tokens.tolist() == [0, 16]


def test_hashes_that_differ_in_their_last_bit_stay_apart(read):
    assert read(jsonl({"hash_ids": [2**64 - 1]}, {"hash_ids": [2**64 - 2]})).prefixes is None


def test_lengths_without_times_arrive_at_a_given_rate(read):
    workload = read("num_prefill_tokens,num_decode_tokens\n5,6\n7,8\n", request_rate=4)
    assert columns(workload) == (generate(2, 1, 1, request_rate=4).arrival_s.tolist(), [5, 7], [6, 8])
    with pytest.raises(InputError, match="has its own times"):
        read(AZURE, request_rate=4)


def test_a_line_without_ids_shares_nothing(read):
    tree = read(jsonl({"hash_ids": [7]}, {}, {"hash_ids": [7.0]})).prefixes
    assert tree.end_tokens[tree.leaf].tolist() == [40, 0, 40]


def test_a_block_size_that_contradicts_the_ids_is_refused(read):
    with pytest.raises(InputError, match=r"line 1: 2 ids for 600 tokens do not fit a block size of 16"):
        read(with_ids((600, 2)), block_size=16)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("a,b,c\n1,2,3\n", "no column of arrival times.* It has a, b, c.* --trace-columns time=NAME"),
        (HEADER, "no rows"),
        ("TIMESTAMP,ContextTokens\n", "no column of output lengths"),
        (HEADER.strip() + ",timestamp\n", "line 1: more than one column is named 'timestamp'"),
        ("2024-03-12 10:00:00,5,5\n" + AZURE, "line 1: .* above the header"),
        ("Title\n" + AZURE + "\n2024-03-13 00:00:02,-4,1", "line 6: the prompt length is -4"),
        (AZURE.replace(",30", ",2.5"), "line 2: the output length is 2.5"),
        (AZURE.replace(",30", ","), "line 2: GeneratedTokens is empty"),
        (AZURE.replace("1200", "1,200"), "line 2: the row has 4 cells"),
        (AZURE.replace("1200", "1.000"), "line 2: .* thousands separator"),
        (AZURE[:-3], "line 3: the row has 2 cells"),
        (AZURE.replace(",30", ',"30'), "check the quotes"),
        (dated("45364.25"), "in what unit TIMESTAMP is.* a spreadsheet's days"),
        (dated("2024-03-12 10:00"), "line 2: .* with seconds"),
        (dated("2024-03-12 10:00:00", "2024-13-03 10:00:00"), "line 3: .* not valid"),
        (dated("13/03/2024 10:00:00", "03/14/2024 10:00:00"), "line 3: .* order of the dates above"),
        (dated("01/02/2024 10:00:00", "02/02/2024 10:00:00"), "line 3: .* ambiguous"),
        (dated("2024-03-12 10:00:00 CST"), "line 2: .* not valid"),
        (jsonl({}, {})[:-9], "line 2: .* not one whole JSON object"),
        (json.dumps([{"timestamp": 0}], indent=1)[:-3], "is cut short"),
        (AZURE.replace("GeneratedTokens", "GenratedTokens"), "Did you mean GenratedTokens"),
        (AZURE.replace(HEADER, HEADER + ",tokens,tokens\n"), "line 2: .* holds units"),
        ("id,arrival_s,isl,osl\n1,2,3,4\nTotal,2,3,4\n\n", "line 3: .* holds totals"),
        ("arrival_s;isl;osl\n1.234;3;4\n", "line 2: arrival_s is '1.234'; .* thousands separator"),
        ("arrival_s,time_ms,isl,osl\n1,2,3,4\n", "time_ms and arrival_s could each hold"),
        ("timestamp,input_length,output_length\n5,3,4\n", "in what unit timestamp is.* --trace-time-unit"),
        (BURSTGPT[:-26], "line 4: .* cut short"),
        (BURSTGPT.replace(",18,", ",0,").replace(",276,", ",0,"), "failed when the trace was recorded"),
        (json.dumps({"total_input_tokens": 5}), "--save-detailed"),
        (json.dumps(BENCH | {"output_lens": [1]}), "output_lens must be a list with one number for each"),
        (2 * (json.dumps(BENCH) + "\n"), "holds 2 benchmark results"),
        ("\n" + jsonl({}, {"output_length": None}), "line 3: output_length is empty"),
        (jsonl({}, {"timestamp": float("nan")}), "line 2: timestamp is 'NaN'"),
        (jsonl({"input_length": True}), "line 1: input_length is 'True'"),
        ("time_ms,input_length,output_length\n0,4,4\n-5,4,4\n", "line 3: the arrival time is -0.005"),
        ("time_ms,input_length,output_length\n1.7e9,4,4\n", "line 2: .* Unix time in s"),
        ("time_ms,input_length,output_length\n1.7e15,4,4\n", "line 2: .* Unix time in us"),
        (jsonl({"chat_id": 1, "timestamp": 5}), "in what unit"),
        (jsonl({}, {"hash_ids": [1e19]}), "line 2: .* list of integers"),
        (with_ids((600, 2), (32, 2), (600, 2)), "line 2: .* no block size"),
        (with_ids((100, 6)), "any block size from 17 to 19.* --trace-block-size"),
    ],
)
def test_an_unusable_file_is_refused_with_its_name_line_and_cause(read, text, message):
    with pytest.raises(InputError, match=f"trace.*{message}"):
        read(text)


def test_a_file_that_is_missing_or_not_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        read_trace(tmp_path / "trace")
    (tmp_path / "trace").write_bytes(gzip.compress(AZURE.encode()))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_trace(tmp_path / "trace")


@pytest.mark.filterwarnings("ignore::jaxsim.InputNote")
@pytest.mark.parametrize(
    ("name", "summary"),
    [
        ("AzureLLMInferenceTrace_conv.csv", (19_366, 3502, 1155, 211)),
        ("AzureLLMInferenceTrace_code.csv", (8819, 3436, 2048, 28)),
        ("mooncake_conversation_first8000.jsonl", (8000, 2436, 12_396, 347)),
        ("mooncake_synthetic.jsonl", (3993, 1022, 15_325, 149)),
        ("vllm_bench_detailed_2024.json", (621, 62, 112, 194)),  # The other 379 have no output.
    ],
)
def test_the_public_traces_have_their_known_count_span_and_mean_lengths(shared_data, name, summary):
    workload = read_trace(shared_data / "traces" / name)
    found = len(workload), workload.arrival_s.max(), workload.prompt_tokens.mean(), workload.output_tokens.mean()
    assert tuple(np.round(found)) == summary


def test_mooncake_conversations_all_share_one_block_of_512_tokens(shared_data):
    tree = read_trace(shared_data / "traces" / "mooncake_conversation_first8000.jsonl").prefixes
    assert tree.end_tokens[tree.parent == 0].tolist() == [0, 512]
    assert tree.leaf.all()
