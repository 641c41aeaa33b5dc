"""However a table is saved, it reads as the numbers that were written; whatever is in it, a refusal is one line."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
import threading
import zipfile
from contextlib import nullcontext
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxsim import files
from jaxsim.errors import InputError
from jaxsim.fit.table import read_csv
from jaxsim.specs import load_gpu, load_model, parse_bandwidth
from jaxsim.tables import text, write_csv
from jaxsim.workload import make_workload, read_trace

SEEDED = settings(
    max_examples=120,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
VIDUR = b"arrived_at,num_prefill_tokens,num_decode_tokens\n0.5,1200,3\n2,40,5\n"
MOONCAKE = b"".join(
    b'{"timestamp": %d, "input_length": 40, "output_length": 3, "hash_ids": [0, %d, 7]}\n' % (n, n) for n in (1, 2)
)

requests = st.lists(
    st.tuples(st.integers(0, 10**9), st.integers(1, 2_000_000), st.integers(1, 5000)), min_size=1, max_size=12
)
styles = st.fixed_dictionaries(
    {
        "separator": st.sampled_from(",;\t|"),
        "marks": st.sampled_from([("", "."), ("", ","), (",", "."), (".", ","), ("\N{NO-BREAK SPACE}", ",")]),
        "line_end": st.sampled_from(["\n", "\r\n", "\r"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "title": st.sampled_from([[], [["Requests, by day; all of them"], []], [["Rows", "12"]], [["# 2024"]]]),
        "spell": st.sampled_from([str, str.upper, lambda name: f" {name.replace('_', ' ').title()} "]),
        "gap": st.sampled_from([[], [[]], [["", "", "", ""]], [["  "]]]),
        "note": st.sampled_from(["", 'a "b", c', "two\nlines", "#1"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
        "block_bytes": st.sampled_from([200, 2**22]),
    }
)


def saved(header, rows, style):
    def spelled(number):
        thousands, decimal = style["marks"]
        digits = f"{number:,.4f}" if isinstance(number, float) else f"{number:,}"
        return digits.translate({ord(","): thousands, ord("."): decimal})

    table = [*style["title"], ["note", *map(style["spell"], header)]]
    for row in rows:
        table += [[style["note"], *map(spelled, row)], *style["gap"]]
    out = io.StringIO()
    csv.writer(out, delimiter=style["separator"], quoting=style["quoting"], lineterminator="\n").writerows(table)
    return out.getvalue().replace("\n", style["line_end"]).encode(style["encoding"])


def columns(workload):
    return list(zip(workload.arrival_s, workload.prompt_tokens, workload.output_tokens, strict=True))


@SEEDED
@given(requests, styles)
def test_a_table_reads_as_it_was_written(tmp_path, monkeypatch, rows, style):
    monkeypatch.setattr(text, "_BLOCK_BYTES", style["block_bytes"])
    rows = [(ticks / 10**4, prompt, output) for ticks, prompt, output in rows]
    header = ["arrived_at", "num_prefill_tokens", "num_decode_tokens"]
    (tmp_path / "table.csv").write_bytes(saved(header, rows, style))
    assert columns(read_trace(tmp_path / "table.csv")) == rows
    assert list(read_csv(tmp_path / "table.csv")[header].itertuples(index=False)) == rows


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1.500;1024;3\n12.250;7;3", [(1.5, 1024, 3), (12.25, 7, 3)]),
        ("1,500;1024;3\n12,250;7;3", [(1.5, 1024, 3), (12.25, 7, 3)]),
        ("1.500;1;3\n0,5;7;3", [(1500, 1, 3), (0.5, 7, 3)]),
        ("1;1.024;3\n2;7;3", [(1, 1024, 3), (2, 7, 3)]),
        ("1;1.000;3\n2;7;3", None),
        ("1.500;1024;3\n12;7;3", None),
    ],
)
def test_three_digits_after_a_mark_are_read_as_the_other_numbers_show(tmp_path, rows, expected):
    (tmp_path / "trace").write_text("arrival_s;isl;osl\n" + rows)
    with nullcontext() if expected else pytest.raises(InputError, match="thousands separator"):
        assert columns(read_trace(tmp_path / "trace")) == expected


@SEEDED
@given(
    st.lists(st.integers(0, 10**13), min_size=1, max_size=6),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S.%fZ", "%d.%m.%Y %H:%M:%S,%f", "%m/%d/%Y %I:%M:%S.%f %p", "%d %b %Y %X.%f"]),
)
def test_dates_give_the_true_gaps_or_are_called_ambiguous(tmp_path, offsets_us, spelling):
    stamps = [(datetime(2024, 1, 1) + timedelta(microseconds=each)).strftime(spelling) for each in offsets_us]
    (tmp_path / "trace").write_text("time;isl;osl\n" + "".join(f"{stamp};5;5\n" for stamp in stamps))
    try:
        arrival_s = read_trace(tmp_path / "trace").arrival_s
    except InputError as error:
        assert "ambiguous" in str(error) and spelling.startswith("%m/")
    else:
        np.testing.assert_allclose(arrival_s, (np.array(offsets_us) - min(offsets_us)) / 1e6, rtol=0, atol=1e-8)


@SEEDED
@given(
    st.lists(st.lists(st.sampled_from([0, 1, 2**32, -1, 2**63]), max_size=5), min_size=1, max_size=8),
    st.sampled_from(["\n", "\n\n", ",\n"]),
)
def test_json_lines_share_the_prefixes_of_their_ids(tmp_path, monkeypatch, lists, line_end):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 100)
    lengths = [16 * len(ids) or 5 for ids in lists]
    records = [
        {"timestamp": 0, "input_length": tokens, "output_length": 1} | ({"hash_ids": ids} if ids else {})
        for tokens, ids in zip(lengths, lists, strict=True)
    ]
    (tmp_path / "trace").write_text(line_end.join(map(json.dumps, records)))
    trees = read_trace(tmp_path / "trace").prefixes, make_workload(lengths, lengths, lengths, lists, 16).prefixes
    found, expected = (tree and tree.end_tokens[tree.leaf].tolist() for tree in trees)
    assert found == expected


@pytest.mark.parametrize("block_bytes", [1, 2**22])
def test_the_point_of_a_json_number_is_decimal_whatever_text_stands_beside_it(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(text, "_BLOCK_BYTES", block_bytes)
    rows = [{"arrival_s": time_s, "isl": 1, "osl": 1} for time_s in (1.234, "1,5")]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    assert read_trace(tmp_path / "trace").arrival_s.tolist() == [1.234, 1.5]


CONFIG = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
CONFIG |= {"intermediate_size": 128, "vocab_size": 100, "max_position_embeddings": 512}
SAMPLES = [
    ("trace.csv", VIDUR, read_trace),
    (
        "trace.csv",
        b"TIMESTAMP,ContextTokens,GeneratedTokens\n13.3.2024 0:00:01,12,3\n13.3.2024 0:00:02,1,2",
        read_trace,
    ),
    ("trace.jsonl", MOONCAKE, read_trace),
    (
        "trace.json",
        b'{"request_rate": 2, "input_lens": [1, 2], "output_lens": [3, 4], "start_times": [5, 6]}',
        read_trace,
    ),
    ("profile.csv", b"layer,tokens,time_us\nmlp,1,2.5\nmlp,2,3.5\n", read_csv),
    ("config.json", json.dumps(CONFIG).encode(), load_model),
    ("gpu.toml", b'memory = "96GB"\nmemory_bandwidth = "4TB/s"\nbf16_tflops = 148.5\n', load_gpu),
]
JUNK = [b"", b"-", b'"', b",", b";", b"\n", b"[", b"]", b"{", b"null", b"NaN", b"e999", b"0" * 25, b"\xff", b"\0", b"."]


@pytest.mark.filterwarnings("ignore::jaxsim.InputNote")
@settings(SEEDED, max_examples=600)
@given(
    st.sampled_from(SAMPLES),
    st.lists(st.tuples(st.integers(0, 170), st.integers(0, 6), st.sampled_from(JUNK)), max_size=3),
)
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, sample, edits):
    name, data, reader = sample
    for place, removed, junk in edits:
        data = data[: place % (len(data) + 1)] + junk + data[place % (len(data) + 1) + removed :]
    (tmp_path / name).write_bytes(data)
    try:
        reader(tmp_path / name)
    except InputError as error:
        assert edits and "\n" not in str(error)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "data", "reader"), SAMPLES, ids=[name for name, *_ in SAMPLES])
def test_every_text_format_reads_the_same_as_windows_saves_it(tmp_path, name, data, reader, encoding):
    (tmp_path / name).write_bytes(data)
    expected = repr(reader(tmp_path / name))
    (tmp_path / name).write_text(data.decode(), encoding, newline="\r\n")
    assert repr(reader(tmp_path / name)) == expected


def test_a_trace_can_come_through_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[VIDUR], daemon=True).start()
    assert columns(read_trace(tmp_path / "pipe")) == [(0.5, 1200, 3), (2, 40, 5)]


@SEEDED
@given(st.integers(1, 10**4), st.sampled_from("kMGT"), st.sampled_from(["b/s", "bps", "bit/s"]))
def test_bits_are_an_eighth_of_bytes(number, prefix, bits):
    assert 8 * parse_bandwidth(f"{number} {prefix}{bits}") == parse_bandwidth(f"{number}{prefix}B/s")


def packed(path, data):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("trace", data)
    elif path.suffix in (".zst", ".lz4"):
        with pa.output_stream(path) as stream:
            stream.write(data)
    else:
        with files._UNPACKERS[path.suffix](path, "wb") as stream:
            stream.write(data)
    return path


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zip", ".zst", ".lz4"])
def test_a_compressed_file_reads_the_same_and_half_of_one_is_refused(tmp_path, suffix):
    path = packed(tmp_path / f"trace.csv{suffix}", VIDUR)
    assert columns(read_trace(path)) == [(0.5, 1200, 3), (2, 40, 5)]
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match="cut short"):
        read_trace(path)


@pytest.mark.parametrize(
    ("filling", "limit"), [(b"0,1,1\n", "50,000,000 rows"), (b"0", "256 MiB a line")], ids=["rows", "line"]
)
def test_a_small_file_that_unpacks_past_a_limit_is_refused_unread(tmp_path, monkeypatch, filling, limit):
    monkeypatch.setattr(text.TextBlock, "of", None)
    (tmp_path / "trace.gz").write_bytes(gzip.compress(VIDUR) + gzip.compress(filling * 10**6) * 5000)
    with pytest.raises(InputError, match=limit):
        read_trace(tmp_path / "trace.gz")


def test_reading_a_clean_trace_does_not_import_pandas(tmp_path):
    (tmp_path / "azure").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n2024-03-13 00:00:01.25,12,3\n")
    (tmp_path / "vidur").write_bytes(VIDUR)
    (tmp_path / "mooncake").write_bytes(MOONCAKE)
    script = "import sys, jaxsim; [jaxsim.read_trace(path) for path in sys.argv[1:]]; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], check=True)


def test_a_written_table_keeps_every_digit_and_its_text_stays_text(tmp_path):
    write_csv(pd.DataFrame({"id": ["=1+1", 'a, "b"'], "time_s": [0.1 + 0.2, np.nan]}), tmp_path / "out.csv")
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows == [["id", "time_s"], ["'=1+1", "0.30000000000000004"], ['a, "b"', ""]]


@pytest.mark.parametrize(
    ("texts", "guard"),
    [
        (["2026_03_run_a", "8xH100", "70b-fp8", "1024x1024", "(a)", "#1", "42", "a=1", "3e"], ""),
        (["=A1", "+1", "-x", "@sum", " =1", "\t1", "'a", "007", "1e5", "1.50", "2026-03-01", "1/2", "Mar 1"], "'"),
        (["12:30", "5%", "$5", "TRUE", "#N/A", "123456789012345678"], "'"),
    ],
)
def test_only_text_that_a_spreadsheet_would_run_or_retype_is_guarded(tmp_path, texts, guard):
    write_csv(pd.DataFrame({"id": texts}), tmp_path / "out.csv")
    _, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert rows == [[guard + each] for each in texts]
