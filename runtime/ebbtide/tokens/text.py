"""Counts text: exactly with tiktoken, or by a cautious estimate."""

import functools
import string
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import tiktoken

from ebbtide_actors.model.setup import Counter

Tokenizer = str | Callable[[str], Any]

CUSTOM = "custom:"
_LOAD_SECONDS = 4.0
_SLICE = 8_192  # tiktoken is quadratic on long runs, and panics on some
SAMPLED_FROM, _WINDOW = 3_000, 128  # characters
_STRETCH, _STRIDE = 4 * _WINDOW, 237
_SEAM = 0.35  # tokens that cutting a word adds to a window
_MOST_SLICES = 128  # a longer text is sampled

_PROBES = (
    "Tide",
    "Twice a day the sea withdraws from the estuary, leaving its mudflats to the oystercatchers. " * 11,
    'def parse_row(rowId):\n\t    return {"id": 20481024, "path": "src/a_b.py"}  # 0x9fe3\n' * 7,
    "潮水每天退去两次。Приливы и отливы. المد والجزر. Gezeitenströmung 🌊" * 5,
    "<|im_start|>user\n<image><img>[INST] <s></s><|im_end|>\n\n",
)

# Tokens per byte, fitted to stay at or above o200k on prose, code, base64 and Chinese.
_WEIGHTS = (
    (string.ascii_lowercase.encode(), 0.25),
    (string.ascii_uppercase.encode(), 1.1),
    (string.digits.encode(), 0.85),
    (string.punctuation.encode(), 0.7),
    (b" ", 0.1),
)
_OTHER_ASCII, _NON_ASCII = 0.7, 0.4


def estimate(text: str) -> int:
    data = text.encode(errors="replace")
    tokens = _NON_ASCII * (len(data) - len(data := text.encode("ascii", "ignore")))
    for members, weight in _WEIGHTS:
        tokens += weight * (len(data) - len(data := data.translate(None, members)))
    return int(tokens + _OTHER_ASCII * len(data) + 0.999)


def count_sample(text: str, count: Counter) -> int:
    """Counts a quarter of the text, in windows spread over it, which errs by a few percent."""
    if len(text) < SAMPLED_FROM:
        return count(text)
    # Each at another place in its stretch, or fixed-width records would show only one of their fields.
    starts = (
        start + start * _STRIDE // _STRETCH % (_STRETCH - _WINDOW) for start in range(0, len(text), _STRETCH)
    )
    sample = "".join([text[start : start + _WINDOW] for start in starts])
    return round(count(sample) * len(text) / len(sample) - _SEAM * len(text) / _WINDOW)


def load_tokenizer(tokenizer: Tokenizer) -> tuple[str, Counter]:
    """The counter's name and the counter. Blocks for a few seconds at most."""
    if callable(tokenizer):
        # Named by what it does: every lambda has the same name, and so has every model's `encode`.
        count = _guarded(tokenizer)
        return CUSTOM + ",".join(str(count(probe)) for probe in _PROBES), count
    if tokenizer != "estimate" and (encoding := _encoding(tokenizer)):
        encode = encoding.encode_ordinary
        return tokenizer, _sliced(lambda text: len(encode(text)))
    return "estimate", _sliced(estimate)


@functools.cache
def _encoding(name: str) -> tiktoken.Encoding | None:
    if name not in tiktoken.list_encoding_names():
        raise ValueError(f'tokenizer must be a tiktoken encoding, "estimate" or a callable, not {name!r}')
    loaded = Future[tiktoken.Encoding]()

    def load() -> None:
        try:
            loaded.set_result(tiktoken.get_encoding(name))
        except Exception as error:
            loaded.set_exception(error)

    # A daemon, because tiktoken's download has no timeout.
    threading.Thread(target=load, name="ebbtide-vocabulary", daemon=True).start()
    try:
        return loaded.result(_LOAD_SECONDS)
    except Exception as error:
        warnings.warn(
            f"tiktoken could not load {name} ({type(error).__name__}), so ebbtide counts by a cautious "
            "estimate. For exact counts, point TIKTOKEN_CACHE_DIR at the vocabulary's folder.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


def _sliced(count: Counter) -> Counter:
    def count_all(text: str) -> int:
        if len(text) <= _SLICE:
            return count(text) if text else 0
        step = max(_SLICE, len(text) // _MOST_SLICES)
        slices = [text[start : start + _SLICE] for start in range(0, len(text), step)]
        return round(sum(map(count, slices)) * len(text) / sum(map(len, slices)))

    return count_all


def _guarded(tokenizer: Callable[[str], Any]) -> Counter:
    def count(text: str) -> int:
        try:
            tokens = tokenizer(text) if text else 0
        except Exception:  # some refuse special tokens, and the message is being stored meanwhile
            return estimate(text)
        return len(tokens) if hasattr(tokens, "__len__") else int(tokens)

    return count
