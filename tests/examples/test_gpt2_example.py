import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from harness import compile_checked, make_mesh, native_calls, needs_xla_collectives

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES))

import gpt2  # noqa: E402
import gpt2_jit  # noqa: E402
from gpt2_model import Model, Shape, random_weights  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_modes")]

# No number of ranks divides this vocabulary.
SMALL = Shape(layers=2, width=96, heads=12, context=24, vocabulary=131)
WEIGHTS = random_weights(SMALL)
PROMPT = [130, 0, 65, 66, 22, 129]
CONFIG = {
    "n_layer": SMALL.layers,
    "n_embd": SMALL.width,
    "n_head": SMALL.heads,
    "n_positions": SMALL.context,
    "vocab_size": SMALL.vocabulary,
    "layer_norm_epsilon": SMALL.epsilon,
}


def devices(count):
    return list(make_mesh(model=count).devices)


def numpy_logits(tokens):
    """The whole model in float64, without a cache."""

    def affine(name, x):
        weight, bias = WEIGHTS[f"{name}.weight"], WEIGHTS[f"{name}.bias"]
        return x @ weight.reshape(len(weight), -1) + bias.ravel()

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + SMALL.epsilon)
        return x * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    n = len(tokens)
    x = WEIGHTS["wte.weight"][tokens].astype(np.float64) + WEIGHTS["wpe.weight"][:n]
    for block in (f"h.{i}" for i in range(SMALL.layers)):
        qkv = affine(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        q, k, v = qkv.reshape(n, 3, SMALL.heads, -1).transpose(1, 2, 0, 3)
        scores = np.tril(np.exp(q @ k.mT / np.sqrt(q.shape[-1])))
        heads = scores / scores.sum(-1, keepdims=True) @ v
        x += affine(f"{block}.attn.c_proj", np.concatenate(heads, -1))
        h = affine(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        h *= (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
        x += affine(f"{block}.mlp.c_proj", h)
    return norm("ln_f", x) @ WEIGHTS["wte.weight"].T


@pytest.mark.parametrize("ranks", [1, 2, 4, 6])
def test_generation_follows_numpy(ranks):
    model = Model(SMALL, WEIGHTS, devices(ranks))
    logits = np.stack(list(model.generate(PROMPT, SMALL.context - len(PROMPT))))
    expected = numpy_logits([*PROMPT, *logits.argmax(-1)[:-1]])[len(PROMPT) - 1 :]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize(("ranks", "compression"), [(2, None), (6, "q8")])
def test_every_collective_is_ours(ranks, compression):
    model = Model(SMALL, WEIGHTS, devices(ranks), compression)
    args = model.weights, np.array(PROMPT, np.int32), 0, model.empty_caches(8)
    assert native_calls(compile_checked(model.step, *args)) == ["all_reduce"] * 5


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with a checkpoint whose tokens are characters, and some texts."""
    monkeypatch.chdir(tmp_path)
    vocab = {chr(i): i for i in range(SMALL.vocabulary)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
        "decoder": {"type": "Fuse"},
    }
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
    Path("config.json").write_text(json.dumps(CONFIG))
    prefixed = {f"transformer.{name}": weight for name, weight in WEIGHTS.items()}
    safetensors.numpy.save_file(prefixed, "model.safetensors")
    Path("text").write_text("Two whole windows of text, and then part of a third one.")
    Path("short").write_text("a")
    Path("binary").write_bytes(b"ab\xff")
    return tmp_path


def number_after(words, output):
    return float(re.search(rf"{words} ([-+.\de]+)", output)[1])


def test_perplexity(folder, capsys):
    tokens = list(Path("text").read_bytes())
    losses = []
    for window in tokens[:25], tokens[24:49], tokens[48:]:
        logits = numpy_logits(window[:-1])
        losses += [np.log(np.exp(z).sum()) - z[t] for z, t in zip(logits, window[1:], strict=True)]

    gpt2.main(["--model", ".", "--perplexity", "text"])
    output = capsys.readouterr().out
    assert f"over {len(tokens) - 1} tokens" in output
    assert number_after("Perplexity", output) == pytest.approx(np.exp(np.mean(losses)), 1e-4)

    flags = "--model . --perplexity text --tokens 48 --ranks 4 --compression q8 --compare"
    gpt2.main(flags.split())
    output = capsys.readouterr().out
    assert number_after("device has", output) == pytest.approx(np.exp(np.mean(losses[:48])), 1e-4)
    assert 0 < abs(number_after("change is", output)) < 1


def test_random_weights(monkeypatch, capsys):
    monkeypatch.setattr(gpt2, "RANDOM_SHAPE", Shape(layers=1, width=48, vocabulary=128))
    monkeypatch.delattr(gpt2, "hf_hub_download")
    gpt2.main(["--random-weights", "--ranks", "6", "--compare", "--prompt", "Café"])
    output = capsys.readouterr().out
    assert "\nCaf?" in output
    assert "the same text" in output
    assert number_after("at most", output) < 1e-4


@needs_xla_collectives
def test_automatic_sharding_writes_what_numpy_does(folder, capsys):
    tokens = list(b"Hello")
    for _ in range(3):
        tokens.append(numpy_logits(tokens)[-1].argmax())
    gpt2_jit.main(["--model", ".", "--ranks", "2", "--prompt", "Hello", "--tokens", "3"])
    output = capsys.readouterr().out
    assert output.startswith("".join(map(chr, tokens)))
    assert "native kernels send" in output and number_after("native kernels send", output) >= 95


def test_as_a_script(folder):
    flags = "--model . --ranks 2 --prompt Hello --tokens 3"
    command = [sys.executable, EXAMPLES / "gpt2.py", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"2 x {jax.devices()[0].device_kind}, compression None\nHello")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "a", "--tokens", "1", "--ranks", "5"], "one of [1, 2, 3, 4, 6]"),
        (["--prompt", "a", "--tokens", "1", "--ranks", "12"], "one of [1, 2, 3, 4, 6]"),
        (["--prompt", "", "--tokens", "1"], "has 0 tokens"),
        (["--prompt", "a", "--tokens", "24"], "context of 24"),
        (["--tokens", "0"], "not positive"),
        (["--ranks", "1", "--compression", "q8"], "needs ranks to send to"),
        (["--perplexity", "missing"], "No such file"),
        (["--perplexity", "short"], "needs at least 2"),
        (["--perplexity", "binary"], "not UTF-8, at byte 2"),
    ],
)
def test_bad_arguments(folder, capsys, arguments, message):
    with pytest.raises(SystemExit) as error:
        gpt2.main(["--model", ".", *arguments])
    assert message in f"{error.value} {capsys.readouterr().err}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", CONFIG | {"activation_function": "relu"}, "activation_function='relu'"),
        ("config.json", CONFIG | {"n_layer": 3}, "has no h.2.ln_1.weight"),
        ("config.json", {}, "lacks n_layer"),
        ("model.safetensors", "something else", "--random-weights"),
        ("tokenizer.json", None, "No such file"),
    ],
)
def test_bad_checkpoints(folder, name, content, message):
    Path(name).unlink()
    if content is not None:
        Path(name).write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=message):
        gpt2.main(["--model", "."])


@pytest.mark.large
def test_real_weights():
    """The expected values are those of GPT2LMHeadModel in Hugging Face's transformers."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    name = "openai-community/gpt2"
    try:
        gpt2.find(name, "config.json")
    except LocalEntryNotFoundError as error:  # offline, and not in the cache
        pytest.skip(f"can't download {name}: {error}")
    shape, vocabulary, weights = gpt2.load(name)
    prompt = vocabulary.encode("Alan Turing theorized that computers would one day become")
    alone, split = (
        np.stack(list(Model(shape, weights, devices(ranks)).generate(prompt, 8)))
        for ranks in (1, 6)
    )
    np.testing.assert_allclose(split, alone, rtol=0, atol=1e-3)
    likeliest = split[0, [262, 257, 366]]
    np.testing.assert_allclose(likeliest, [-102.8067, -103.7922, -104.1135], rtol=0, atol=1e-3)
    text = vocabulary.decode(split.argmax(-1).tolist())
    assert text == " the most powerful machines on the planet."
