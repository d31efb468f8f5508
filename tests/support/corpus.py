"""A made-up corpus, just large enough for each benchmark that reads one to run."""

import gzip
import json

from benchmarks.harness.calls import messages_of
from benchmarks.harness.workload import Workload

from support import MODELS
from support.fake import FORMATS, FakeProvider, user
from support.samples import conversation


def _write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(json.dumps(value).encode()))


def _transcript(format, messages):
    usage = [
        {"input_tokens": 750 * at, "output_tokens": 9} if at % 2 else None for at in range(len(messages))
    ]
    timed = {"times": list(range(len(messages))), "usage": usage if format == "anthropic" else None}
    return {"format": format, "model": MODELS[format], "system": "Be brief.", "messages": messages, **timed}


def write_corpus(folder):
    long = messages_of("anthropic", Workload().turns(115_000))
    _write(folder / "transcripts" / "coding.json.gz", _transcript("anthropic", long))
    support = conversation("openai-chat", 20)["messages"]
    _write(folder / "transcripts" / "tau.json.gz", _transcript("openai-chat", support))
    chat = [user("openai-chat", "The seal is a heron."), {"role": "assistant", "content": "Noted."}]
    questions = [{"question": "What is the seal?", "evidence": [0]}]
    _write(folder / "recall" / "locomo" / "chat.json.gz", {"messages": chat, "questions": questions})
    for format in FORMATS:
        key = {"gemini": "contents", "openai-responses": "input"}.get(format, "messages")
        params = {"model": MODELS[format], key: [user(format, "Hello.")]}
        params |= {"max_tokens": 99} if format == "anthropic" else {}
        request = {key: params[key]} if format == "gemini" else params
        provider = {"anthropic": "anthropic", "gemini": "google"}.get(format, "openai")
        record = {"source": "made-up", "provider": provider, "request": request, "status": 200}
        _write(
            folder / "exchanges" / f"{format}.jsonl.gz",
            record | {"response": FakeProvider(format).respond(params)},
        )
    return folder
