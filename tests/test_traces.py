"""Trace files give the clean file's requests however they were saved, or a message that names the cause."""

import json

import numpy as np
import pytest

from jaxsim.errors import InputError
from jaxsim.workload import read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-03-13 00:00:01.2500001,1200,30\n2024-03-12 23:59:59.5000000,7,0\n"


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
    workload = read("\ufeff# A note.\n\n" + jsonl(*({"timestamp": timestamp} for timestamp in timestamps)))
    assert columns(workload) == (arrival_s, [40, 40], [3, 3])
    assert (workload.send_order.tolist(), workload.prefixes) == ([1, 0], None)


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


def test_a_line_without_ids_shares_nothing(read):
    tree = read(jsonl({"hash_ids": [7]}, {}, {"hash_ids": [7.0]})).prefixes
    assert tree.end_tokens[tree.leaf].tolist() == [40, 0, 40]


def test_a_block_size_that_contradicts_the_ids_is_refused(read):
    with pytest.raises(InputError, match=r"line 1: 2 hash_ids for 600 tokens do not fit a block size of 16"):
        read(with_ids((600, 2)), block_size=16)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("a,b,c\n1,2,3\n", "not a known kind of trace"),
        (HEADER, "no rows"),
        ("TIMESTAMP,ContextTokens\n", "line 1: .* 0 columns named GeneratedTokens"),
        (HEADER.strip() + ",timestamp\n", "line 1: .* 2 columns named TIMESTAMP"),
        ("2024-03-12 10:00:00,5,5\n" + AZURE, "line 1: .* above the header"),
        ("Title\n" + AZURE + "\n2024-03-13 00:00:02,-4,1", "line 6: the prompt length is -4"),
        (AZURE.replace(",30", ",2.5"), "line 2: the output length is 2.5"),
        (AZURE.replace(",30", ","), "line 2: '' is not a token count"),
        (AZURE.replace("1200", "1,200"), "line 2: the row has 4 cells"),
        (AZURE.replace("1200", "1.000"), "line 2: .* thousands separator"),
        (AZURE[:-3], "line 3: the row has 2 cells"),
        (AZURE.replace(",30", ',"30'), "check the quotes"),
        (dated("45364.25"), "line 2: .* not a date"),
        (dated("2024-03-12 10:00"), "line 2: .* with seconds"),
        (dated("2024-03-12 10:00:00", "2024-13-03 10:00:00"), "line 3: .* not valid"),
        (dated("13/03/2024 10:00:00", "03/14/2024 10:00:00"), "line 3: .* order of the dates above"),
        (dated("01/02/2024 10:00:00", "02/02/2024 10:00:00"), "line 3: .* ambiguous"),
        (dated("2024-03-12 10:00:00 CST"), "line 2: .* not valid"),
        (jsonl({}, {})[:-9], "line 2: .* not one whole JSON object"),
        (json.dumps([{"timestamp": 0}], indent=1), "line 1: .* no array"),
        ("\n" + jsonl({}, {"output_length": None}), "line 3: output_length is missing"),
        (jsonl({}, {"timestamp": float("nan")}), "line 2: timestamp is NaN"),
        (jsonl({"input_length": True}), "line 1: input_length is true"),
        (jsonl({}, {"timestamp": -5}), "line 2: the arrival time is -0.005"),
        (jsonl({"timestamp": 1.7e9}), "line 1: .* Unix time in another unit"),
        (jsonl({"timestamp": 1.7e15}), "line 1: .* Unix time in another unit"),
        (jsonl({"chat_id": 1, "parent_chat_id": -1}), "Bailian"),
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
    (tmp_path / "trace").write_text(AZURE, encoding="utf-16")
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    ("name", "summary"),
    [
        ("AzureLLMInferenceTrace_conv.csv", (19_366, 3502, 1155, 211)),
        ("AzureLLMInferenceTrace_code.csv", (8819, 3436, 2048, 28)),
        ("mooncake_conversation_first8000.jsonl", (8000, 2436, 12_396, 347)),
        ("mooncake_synthetic.jsonl", (3993, 1022, 15_325, 149)),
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
