"""The Llama example on a cluster, against its run on one local device."""

import json
import sys

import numpy as np
import pytest

import byways
from striking import losses, strike
from support import losses_in, wait_until

tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.slow
ONE_DEVICE = {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
WORDS = ["end", "user:", "model:", *(f"w{n}" for n in range(61))]


@pytest.fixture
def llama(processes, tmp_path):
    def start(env, *arguments):
        # The standard output alone has the answers.
        script = 'exec "$0" -m byways.examples.llama "$@" 2>>"$ERRORS"'
        errors = tmp_path / "errors.log"
        env = env | {"BYWAYS_PLUGIN": "1", "ERRORS": str(errors)}
        return processes.start("sh", "-c", script, sys.executable, *arguments, env=env)

    return start


@pytest.fixture
def tiny(tmp_path):
    """A model with random weights, whose heads divide among 8 devices."""
    import jax
    from safetensors.numpy import save_file

    from byways.examples.llama import files, model

    (folder := tmp_path / "tiny").mkdir()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": len(WORDS)}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 8}
    rest = {"model_type": "llama", "max_position_embeddings": 128, "rms_norm_eps": 1e-5}
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}model:"
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    for name, value in {
        "config.json": sizes | heads | rest,
        "tokenizer_config.json": {"chat_template": template},
        "tokenizer.json": {
            "version": "1.0",
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "end"},
            "pre_tokenizer": {"type": "WhitespaceSplit"},
        },
    }.items():
        (folder / name).write_text(json.dumps(value))
    mesh, numbers = jax.sharding.Mesh(jax.devices("cpu")[:1], "model"), np.random.default_rng(0)
    like = model.abstract_weights(files.read_config(folder), mesh, "f")
    weights = {n: numbers.normal(w.ndim == 1, 0.2, w.shape).astype("e") for n, w in like.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def test_it_fine_tunes_saves_and_chats_as_on_one_device(shared_cluster, llama, tiny, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(WORDS[3:] * 3), "utf-8-sig")
    chat = "--tokens=40", "w1 w2 w3", "w9"
    tune = f"--model={tiny}", f"--fine-tune={text}", "--steps=6", "--learning-rate=0.01"
    local = llama(ONE_DEVICE, *tune, *chat)
    output = llama(shared_cluster.env, *tune, f"--save={tmp_path}/tuned", *chat).finish()
    expected = local.finish()
    np.testing.assert_allclose(losses_in(output), losses_in(expected), atol=1e-3)
    assert losses_in(output)[-1][1] < losses_in(output)[0][1] / 2
    answers = output.splitlines()[6:]
    assert answers == expected.splitlines()[6:] and [len(a.split()) for a in answers] == [40, 40]
    saved = llama(ONE_DEVICE, f"--model={tmp_path}/tuned", *chat).finish()
    assert saved.splitlines() == answers


def test_a_decoder_that_reuses_its_cache_agrees_with_the_whole_text(tiny):
    import itertools

    import jax

    from byways.examples.llama import files, model

    config, mesh = files.read_config(tiny), jax.sharding.Mesh(jax.devices("cpu")[:1], "model")
    weights = byways.load_safetensors(tiny, model.abstract_weights(config, mesh, "f"))
    decoder, text = model.Decoder(config, weights, mesh, 80), list(range(3, 43))
    likeliest = jax.jit(
        lambda t: model.logits_of(weights, model.forward(config, weights, t)[0]).argmax(-1)
    )
    for keep in 40, 33, 50, 1, 1:  # Each prompt has another part in common with the last text.
        prompt = [*text[:keep], keep]
        text = prompt + list(itertools.islice(decoder.continuation(prompt), 35))
        assert len(text) == min(len(prompt) + 35, 80)
        expected = likeliest(np.pad(text, (0, 80 - len(text))))
        assert text[len(prompt) :] == expected[len(prompt) - 1 : len(text) - 1].tolist()


@pytest.mark.heavy
@pytest.mark.timeout(1200)
def test_smollm_answers_as_on_one_device_through_20_kills(start_cluster, llama):
    from byways.examples.llama.__main__ import MODEL, files

    try:
        folder = files.find_model(MODEL)
    except SystemExit as error:
        pytest.skip(str(error))
    asked = f"--model={folder}", "--tokens=300", "Tell a very long story about a mountain road."
    expected = llama(ONE_DEVICE, *asked).finish(timeout=600)
    assert "mountain" in expected and len(expected.split()) > 200
    cluster = start_cluster(2, 1, activate=False, max_replay=2)
    answering = llama(cluster.env, *asked)
    for number in range(20):
        shown = len(answering.output)
        wait_until(lambda shown=shown: len(answering.output) > shown, "another token", 300)
        wait_until(lambda: not cluster.status()["repair"]["under_way"], "the last repair", 300)
        strike(cluster, number % 2)
        assert len(answering.output) < len(expected) - 1, "the answer ended before the kills"
    assert answering.finish(timeout=600) == expected and losses(cluster) == 20


def test_without_its_extra_it_says_what_to_install(processes):
    script = "import runpy, sys; sys.modules['optax'] = None; runpy.run_module(sys.argv[1])"
    process = processes.start(sys.executable, "-c", script, "byways.examples.llama")
    assert process.wait() == 1
    assert "needs optax" in process.output and "[examples]" in process.output
    assert "Traceback" not in process.output
