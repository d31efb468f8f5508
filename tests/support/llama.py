"""A real llama-server, on a model with no weights to speak of: it says one fixed thing, word by word.

The chat template, the parsers, the token counts and the errors are the server's own. `make llama` installs
the server and fetches the templates, which keep their own licences and so are not in this repository.
"""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

HOME = Path(os.environ.get("EBBTIDE_LLAMA", Path(__file__).parents[2] / ".llama"))
SERVER, TEMPLATES = HOME / "bin" / "llama-server", HOME / "templates"
WINDOW = 4_096
_WIDTH, _WORDS = 32, 30_000


def require_server():
    if not (SERVER.exists() and TEMPLATES.is_dir()):
        (pytest.fail if os.environ.get("EBBTIDE_REQUIRE_LLAMA") else pytest.skip)(
            "llama-server is not installed; run `make llama`"
        )


def write_model(path, pieces):
    """Each of `pieces` is one token. Any other token leads to the first, and the last leads to the end."""
    import gguf
    import numpy
    import tiktoken

    encoding = tiktoken.get_encoding("o200k_base")
    words = (encoding.decode_single_token_bytes(rank) for rank in range(_WORDS))
    plain = [
        word.decode().replace(" ", "▁") for word in words if word.isascii() and word.decode().isprintable()
    ]
    said = [piece.replace(" ", "▁") for piece in pieces]
    plain = [word for word in plain if word not in said]
    kinds = gguf.TokenType
    tokens = [("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL)]
    tokens += [(f"<0x{byte:02X}>", kinds.BYTE) for byte in range(256)]
    tokens += [(word, kinds.NORMAL) for word in (*plain, *said)]

    states, logits = numpy.zeros((2, len(tokens), _WIDTH), numpy.float32)
    first = len(tokens) - len(said)
    states[:first, 0] = 1
    for step, token in enumerate([*range(first, len(tokens)), 2]):
        logits[token, step] = 10
        if token != 2:
            states[token, step + 1] = 1

    model = gguf.GGUFWriter(path, "llama")
    sizes = {"context_length": 65_536, "embedding_length": _WIDTH, "feed_forward_length": _WIDTH}
    for name, value in {**sizes, "block_count": 1, "head_count": 1, "layer_norm_rms_eps": 1e-6}.items():
        getattr(model, f"add_{name}")(value)
    model.add_tokenizer_model("llama")
    model.add_token_list([text for text, _ in tokens])
    model.add_token_types([kind for _, kind in tokens])
    model.add_token_scores([-float(rank) for rank in range(len(tokens))])
    model.add_tensor("token_embd.weight", states)
    model.add_tensor("output.weight", logits)
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        model.add_tensor(f"{norm}.weight", numpy.ones(_WIDTH, numpy.float32))
    for layer in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        model.add_tensor(f"blk.0.{layer}.weight", numpy.zeros((_WIDTH, _WIDTH), numpy.float32))
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()
    return path


@contextmanager
def serving(model, template):
    """Gives the server's URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [SERVER, "-m", model, "--host", "127.0.0.1", "--port", str(port), "-c", str(WINDOW), "-np", "1"]
    command += ["-t", "1", "--jinja", "--chat-template-file", TEMPLATES / f"{template}.jinja"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_up(url):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server does not start with {template}")
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def _is_up(url):
    try:
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


def sdk(format, url):
    """The real SDK's client, and its call."""
    import anthropic
    import openai

    options = {"api_key": "none", "max_retries": 0, "default_headers": {"Connection": "close"}}
    if format == "anthropic":
        client = anthropic.AsyncAnthropic(base_url=url, **options)
        return client, client.messages.create
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
    return client, client.chat.completions.create if format == "openai-chat" else client.responses.create
