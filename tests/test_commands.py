import json
import re
import shlex

import pytest

import jaxsim
from jaxsim.search import Evaluator
from jaxsim.search.commands import megatron_command, vllm_commands
from jaxsim.training import Layout
from jaxsim.training.layout import FULL

LOAD = {"num_prompts": 8, "input_len": 8, "output_len": 8}


def vllm(**settings):
    study = jaxsim.Study(**settings, **LOAD)
    return vllm_commands(Evaluator(study).build({})[0], study.settings({}))


def options(line):
    """As a shell and then argparse would read them."""
    words = [*shlex.split(line), "--"]
    pairs = zip(words, words[1:], strict=False)  # noqa: RUF007
    return {word[2:]: after.startswith("--") or after for word, after in pairs if word.startswith("--")}


def test_vllm_gets_the_settings_that_were_simulated():
    given = {"tensor_parallel_size": 2, "quantization": "fp8", "enable_prefix_caching": False, "max_num_seqs": 48}
    (command,) = vllm(model="Meta-Llama-3.1-70B", gpu="h100", replicas=3, hb_bandwidth="100GB/s", **given)
    assert shlex.split(command.line)[:3] == ["vllm", "serve", "meta-llama/Llama-3.1-70B"]
    assert options(command.line) == {
        "tensor-parallel-size": "2",
        "quantization": "fp8",
        "max-num-seqs": "48",
        "max-num-batched-tokens": "8192",
        "gpu-memory-utilization": "0.9",
        "no-enable-prefix-caching": True,
        "async-scheduling": True,
    }
    assert command.what == "3 replicas of 2 h100"


def test_weights_that_vllm_cannot_make_ask_for_a_checkpoint():
    (command,) = vllm(model="Qwen3-32B", gpu="b200", quantization="nvfp4")
    assert "quantization" not in options(command.line)
    assert "checkpoint with nvfp4" in command.notes[0]


def test_two_pools_get_a_command_each_and_a_path_survives_the_shell(tmp_path):
    folder = tmp_path / "it's a $(model)"
    folder.mkdir()
    shape = {"hidden_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 4, "intermediate_size": 4096}
    more = {"vocab_size": 32000, "max_position_embeddings": 4096, "model_type": "llama"}
    (folder / "config.json").write_text(json.dumps(shape | more))
    prefill, decode = vllm(model=str(folder / "config.json"), gpu="h100", prefill={"tensor_parallel_size": 2})
    assert shlex.split(prefill.line)[2] == str(folder)
    assert [options(each.line)["tensor-parallel-size"] for each in (prefill, decode)] == ["2", "1"]
    assert json.loads(options(decode.line)["kv-transfer-config"])["kv_connector"] == "NixlConnector"


def test_megatron_gets_the_layout_and_the_recipe():
    job = jaxsim.training_job("GPT-175B", "h100", 1024, 1024, overlap=("dp",), precision="fp8", dropout=True)
    layout = Layout(tp=8, dp=16, pp=8, interleave=3, zero_stage=1, recompute=FULL, sequence_parallel=1, tp_hb=8)
    command = megatron_command(job, layout)
    assert options(command.line) == {
        "tensor-model-parallel-size": "8",
        "pipeline-model-parallel-size": "8",
        "sequence-parallel": True,
        "num-virtual-stages-per-pipeline-rank": "3",
        "micro-batch-size": "1",
        "global-batch-size": "1024",
        "seq-length": "2048",
        "recompute-granularity": "full",
        "recompute-method": "uniform",
        "recompute-num-layers": "1",
        "use-distributed-optimizer": True,
        "bf16": True,
        "fp8-format": "hybrid",
        "overlap-grad-reduce": True,
        "overlap-param-gather": True,
        "no-overlap-p2p-communication": True,
    }
    assert not command.notes
    assert "2 TP x 4 PP" in megatron_command(job, layout._replace(tp_hb=2, pp_hb=4)).notes[0]


@pytest.mark.parametrize(("model", "pp", "interleave"), [("Meta-Llama-3.1-405B", 16, 4), ("DeepSeek-R1", 8, 1)])
def test_uneven_stages_hold_every_layer_and_only_the_ends_are_short(model, pp, interleave):
    job = jaxsim.training_job(model, "h100", 1024, 1024)
    line = megatron_command(job, Layout(pp=pp, dp=1024 // pp, interleave=interleave)).line
    chunks = re.sub(r"t\*(\d+)", lambda run: "t" * int(run[1]), options(line)["pipeline-model-parallel-layout"])
    layers = [chunk.count("t") for chunk in chunks.split("|")]
    by_stage = [sum(layers[stage::pp]) for stage in range(pp)]
    assert (chunks[0], chunks[-1], len(layers), sum(layers)) == ("E", "L", pp * interleave, job.model.layers)
    assert set(by_stage[1:-1]) == {-(-job.model.layers // pp)}
