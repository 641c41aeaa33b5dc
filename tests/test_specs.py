import dataclasses
import json

import pytest
from synthetic_profile import CONFIG

from jaxsim.errors import InputError
from jaxsim.specs import (
    Gpu,
    default_limits,
    kv_blocks,
    load_gpu,
    load_model,
    parse_bandwidth,
    parse_duration,
    parse_size,
)

PUBLISHED_BILLIONS = {
    "Meta-Llama-3.1-8B": 8.03,
    "Meta-Llama-3.1-70B": 70.6,
    "Meta-Llama-3.1-405B": 406,
    "Mixtral-8x7B-v0.1": 46.7,
    "Qwen3-8B": 8.2,
    "Qwen3-32B": 32.8,
    "Qwen3-30B-A3B": 30.5,
}
REFUSED = {
    "DeepSeek-R1": "MLA",
    "Kimi-K2.5": "MLA",
    "MiniMax-M2.5": "quantised",
    "Qwen3-235B-A22B-FP8": "quantised",
    "Qwen3-32B-FP8": "quantised",
    "Qwen3.5-397B-A17B": "linear attention",
    "gpt-oss-120b": "sliding-window",
}
LLAMA = load_model("Meta-Llama-3.1-8B")


def load_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return load_model(folder)


def blocks(model=LLAMA, gpu="rtx4090", degree=1, block_size=16, utilization=0.9, tokens=2048, sequences=256):
    return kv_blocks(model, load_gpu(gpu), degree, block_size, utilization, tokens, sequences)


@pytest.mark.parametrize(("name", "billions"), PUBLISHED_BILLIONS.items())
def test_parameters_add_up_to_the_published_count(name, billions):
    assert load_model(name).parameters() == pytest.approx(billions * 1e9, rel=0.003)


@pytest.mark.parametrize("name", PUBLISHED_BILLIONS)
def test_a_builtin_model_equals_its_published_config(shared_data, name):
    assert load_model(name) == load_model(shared_data / "models" / name)


@pytest.mark.parametrize(("name", "feature"), REFUSED.items())
def test_an_unmodelled_feature_is_refused_alike_by_name_and_by_config(shared_data, name, feature):
    for source in (name, shared_data / "models" / name / "config.json"):
        with pytest.raises(InputError, match=feature):
            load_model(source)


@pytest.mark.parametrize("name", ["meta-llama/Llama-3.1-8B", "meta-llama/Meta-Llama-3.1-8B-Instruct", "LLAMA-3.1-8b"])
def test_a_model_answers_to_its_usual_ids(name):
    assert load_model(name) == LLAMA


@pytest.mark.parametrize("name", ["Meta-Lama-3.1-8B", "someone/Llama-3.1-8B"])
def test_an_unknown_model_gets_the_nearest_name(name):
    with pytest.raises(InputError, match=r"Did you mean Meta-Llama-3\.1-8B\?"):
        load_model(name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sliding_window": 4096}, "sliding-window"),
        ({"shared_expert_intermediate_size": 512}, "shared experts"),
        ({"mlp_only_layers": [0]}, "dense layers among MoE"),
        ({"torch_dtype": "float32"}, "float32"),
        ({"model_type": "gpt_neox"}, "gpt_neox architecture"),
        ({"hidden_size": None}, "has no 'hidden_size'"),
        ({"num_hidden_layers": 0}, "layers is 0"),
        ({"vocab_size": "many"}, "vocab_size is 'many'"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"num_experts": 4, "num_experts_per_tok": 5}, "5 of 4 experts"),
    ],
)
def test_a_config_that_cannot_be_modelled_says_why(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        load_config(tmp_path, CONFIG | change)


@pytest.mark.parametrize("text", ["", "[1]", "{"])
def test_a_file_that_is_no_config_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=r"config\.json is not"):
        load_model(tmp_path)


def test_a_window_that_is_switched_off_is_accepted(tmp_path):
    assert load_config(tmp_path, CONFIG | {"sliding_window": 4096, "use_sliding_window": False}).head_dim == 64


def test_yarn_stretches_the_length_limit(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    assert load_config(tmp_path, CONFIG | {"rope_scaling": yarn}).max_model_len == 16384


def test_gpus_answer_to_their_long_names_and_suggest_the_nearest():
    assert load_gpu("rtx_pro_6000_server") == load_gpu("RTXPRO6000") != load_gpu("rtx4090")
    with pytest.raises(InputError, match=r"Did you mean rtx4090\?"):
        load_gpu("rtx4900")


def test_large_gpus_other_than_the_a100_get_the_large_limits():
    assert default_limits(load_gpu("rtxpro6000")) == default_limits(Gpu("new", 70 * 2**30)) == (8192, 1024)
    assert default_limits(load_gpu("rtx4090")) == default_limits(load_gpu("a100")) == (2048, 256)


def test_kv_capacity_is_near_what_vllm_recorded(shared_data):
    meta = json.loads((shared_data / "serving_runs" / "rtx4090-llama-3.1-8b" / "meta.json").read_text())
    assert blocks() == pytest.approx(meta["kv_cache"]["num_gpu_blocks"], rel=0.05)


@pytest.mark.parametrize(("degree", "block_mib"), [(1, 2), (2, 1), (8, 0.25), (16, 0.25)])
def test_each_further_byte_goes_to_kv_and_kv_heads_are_split_until_one_is_left(degree, block_mib):
    gained = blocks(gpu="h100", degree=degree, utilization=1.0) - blocks(gpu="h100", degree=degree, utilization=0.9)
    assert gained == pytest.approx(8 * 1024 / block_mib, abs=1)  # A tenth of 80 GiB.


def test_larger_limits_leave_less_kv():
    assert blocks(sequences=512) < blocks() > blocks(tokens=16384)


def test_a_model_that_does_not_fit_says_by_how_much():
    model, gpu = load_model("Qwen3-32B"), load_gpu("rtx4090")
    with pytest.raises(InputError, match=r"by [\d.]+ GiB") as refusal:
        kv_blocks(model, gpu, 1, 16, 1.0, 2048, 256)
    short_gib = float(str(refusal.value).split("by ")[1].split()[0])
    enough = dataclasses.replace(gpu, memory_bytes=gpu.memory_bytes + (short_gib + 0.01) * 2**30)
    assert 2 <= kv_blocks(model, enough, 1, 16, 1.0, 2048, 256) <= 6  # 0.01 GiB is 2.6 blocks.


@pytest.mark.parametrize("degree", [0, -2, 3, 64])
def test_an_invalid_tensor_parallel_size_lists_the_valid_ones(degree):
    with pytest.raises(InputError, match=r"from 1, 2, 4, 8, 16, 32\."):
        blocks(degree=degree)


@pytest.mark.parametrize("setting", [{"utilization": 90}, {"utilization": float("nan")}, {"block_size": 0}])
def test_impossible_memory_settings_are_refused(setting):
    with pytest.raises(InputError):
        blocks(**setting)


def test_units_are_read_as_written():
    assert parse_bandwidth("450GB/s") == 450e9
    assert parse_bandwidth("400Gb/s") == parse_bandwidth("0.4 Tbps") == 50e9
    assert parse_duration("2us") == 2e-6
    assert parse_duration("0ms") == 0
    assert (parse_size("80GiB"), parse_size("80GB")) == (80 * 2**30, 80e9)


@pytest.mark.parametrize("text", ["450", "450gb/s", "450GB", "-1GB/s", "0GB/s", "1e999GB/s", "nanGB/s", ""])
def test_an_ambiguous_or_impossible_bandwidth_is_refused(text):
    with pytest.raises(InputError, match="450GB/s"):
        parse_bandwidth(text)


def test_a_bare_number_is_no_duration():
    with pytest.raises(InputError, match="with its unit"):
        parse_duration("2")
