"""Tunix, AXLearn and sglang-jax against their local runs. `.ci/libraries` installs and runs it."""

import json
import os
import re
import sys

import numpy as np
import pytest

from namespaces import inside, namespace, needs_namespaces
from support import ROOT, losses_in

pytestmark = [needs_namespaces, pytest.mark.timeout(2400), pytest.mark.slow]
LOCAL = {"JAX_NUM_CPU_DEVICES": "4", "HF_HUB_OFFLINE": "1"}


def interpreter(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


@pytest.fixture
def isolated(processes):
    """These libraries look for a cloud's metadata server, so they get no route out."""
    with namespace("libraries") as network:
        yield lambda *command: processes.start(*inside(network), *command, env=LOCAL)
        processes.kill_all()


@pytest.fixture
def example(isolated):
    def run(variable, name, *arguments, shape=()):
        python = interpreter(variable)
        launcher = [python, "-m", "byways", "run", *shape, "--"] if shape else []
        return isolated(*launcher, python, ROOT / "examples" / name, *arguments).finish(timeout=800)

    return run


def test_tunix_samples_on_one_slice_and_trains_on_another(example):
    def train(*shape):
        output = example("BYWAYS_TUNIX_PYTHON", "tunix_grpo.py", shape=shape)
        rewards = re.findall(r"reward (\S+) for (.*)", output)
        return rewards, re.findall(r"on devices (.*) has weights of norm (\S+)", output)

    (expected, local), (rewards, weights) = train(), train("--slices=2", "--hosts=2")
    assert rewards == expected and float(rewards[-1][0]) > float(rewards[0][0])
    assert [devices for devices, _ in weights] == ["[0, 1]", "[2, 3]"]
    np.testing.assert_allclose([float(norm) for _, norm in weights], float(local[0][1]), rtol=1e-5)


def test_axlearn_trains_and_resumes(example, tmp_path):
    def train(folder, steps, *shape):
        arguments = "axlearn_training.py", tmp_path / folder, f"--steps={steps}"
        return losses_in(example("BYWAYS_AXLEARN_PYTHON", *arguments, shape=shape))

    expected, shape = train("local", 10), ("--slices=2", "--devices=2")
    losses = train("run", 5, *shape) + train("run", 10, *shape)
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    assert len(expected) == 10 and expected[-1][1] < 0.8 * expected[0][1]


WRITE_LLAMA = """
import sys
import numpy as np
from safetensors.numpy import save_file
from transformers import LlamaConfig

# sglang-jax's native attention needs heads of 128.
LlamaConfig(
    architectures=["LlamaForCausalLM"], vocab_size=256, hidden_size=512, intermediate_size=256,
    num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4, max_position_embeddings=128,
).save_pretrained(sys.argv[1])
shapes = {"model.embed_tokens": (256, 512), "model.norm": (512,), "lm_head": (256, 512)}
layer = {f"self_attn.{name}_proj": (512, 512) for name in "qkvo"}
layer |= {"mlp.gate_proj": (256, 512), "mlp.up_proj": (256, 512), "mlp.down_proj": (512, 256)}
layer |= {"input_layernorm": (512,), "post_attention_layernorm": (512,)}
shapes |= {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
normal = np.random.default_rng(0).normal
weights = {
    f"{name}.weight": normal(len(shape) == 1, 0.06, shape).astype(np.float32)
    for name, shape in shapes.items()
}
save_file(weights, f"{sys.argv[1]}/model.safetensors")
"""
SERVER = """
    --tp-size=4 --dtype=float32 --attention-backend=native --skip-tokenizer-init --port=30000
    --max-total-tokens=512 --max-running-requests=2 --chunked-prefill-size=32 --disable-precompile
    --precompile-token-paddings=32 --precompile-bs-paddings=2 --skip-server-warmup
"""
# The long prompt takes two chunks of prefill.
PROMPTS = [[5, 17, 99], list(range(10, 50))]
ASK = """
import sys, urllib.request as http
url, headers = "http://127.0.0.1:30000/generate", {"Content-Type": "application/json"}
print(http.urlopen(http.Request(url, sys.argv[1].encode(), headers)).read().decode())
"""


def test_sglang_jax_serves_the_tokens_of_local_devices(isolated, tmp_path):
    python = interpreter("BYWAYS_SGLANG_PYTHON")
    isolated(python, "-c", WRITE_LLAMA, tmp_path / "llama").finish()
    greedy = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
    request = json.dumps({"input_ids": PROMPTS, "sampling_params": greedy})

    def serve(*command):
        server = isolated(*command, f"--model-path={tmp_path}/llama", *SERVER.split())
        server.wait_for("Uvicorn running", timeout=600)
        answers = json.loads(isolated(sys.executable, "-c", ASK, request).finish(timeout=600))
        server.terminate()
        server.wait()
        return [answer["output_ids"] for answer in answers]

    stock = python, "-m", "sgl_jax.launch_server"
    expected = serve("env", "JAX_PLATFORMS=cpu", *stock, "--enable-single-process")
    assert [len(tokens) for tokens in expected] == [24, 24]
    assert all(len(set(tokens)) > 12 for tokens in expected), "a constant answer shows little"
    cluster = python, "-m", "byways", "run", "--hosts=2", "--devices=2", "--", "env"
    ours = *cluster, "BYWAYS_PLUGIN=1", python, ROOT / "examples/sglang_server.py"
    assert serve(*ours, "--enable-single-process") == expected
    assert serve(*ours) == expected
