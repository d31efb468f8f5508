"""Picks the benchmarks' transcripts from a folder."""

from collections.abc import Collection
from pathlib import Path

from ebbtide.formats import FORMATS
from ebbtide.replay.prompt import Reader, size
from ebbtide.replay.recording import BadRecording, Recording, load
from ebbtide.tokens.text import load_tokenizer

_LONG = 100_000


def long_transcripts(corpus: Path, formats: Collection[str]) -> dict[str, Recording]:
    """Those of over 100,000 tokens in `corpus`, or in its `transcripts` folder if it has one."""
    folder = corpus / "transcripts" if (corpus / "transcripts").is_dir() else corpus
    _, count = load_tokenizer("o200k_base")
    found = {}
    for path in sorted(folder.glob("*.json*")):
        recording = load(path.read_bytes())
        if recording.format in formats:
            params = {"system": recording.system, FORMATS[recording.format].messages_key: recording.messages}
            if size(Reader(recording.format, count).request(params)) > _LONG:
                found[path.name.partition(".json")[0]] = recording
    if not found:
        raise BadRecording(f"{folder} holds no {' or '.join(formats)} transcript of over {_LONG:,} tokens")
    return found
