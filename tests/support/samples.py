"""Synthetic conversations for the tests of the command line and the simulation."""

import json

FORMATS = ("anthropic", "openai-chat", "openai-responses", "gemini")


def conversation(format, steps):
    """An envelope: one request, then `steps` tool calls with their results, ten seconds apart."""
    text = "Find out why the build fails."
    messages = [
        {"role": "user", **({"parts": [{"text": text}]} if format == "gemini" else {"content": text})}
    ]
    for step in range(steps):
        output = f"line of step {step} with nothing wrong in it\n" * 40
        messages += _step(format, f"call_{step}", {"path": f"module_{step}.py"}, output)
    return {"format": format, "messages": messages, "times": [10.0 * at for at in range(len(messages))]}


def _step(format, id, arguments, output):
    function = {"name": "check", "arguments": json.dumps(arguments)}
    if format == "anthropic":
        call = {"type": "tool_use", "id": id, "name": "check", "input": arguments}
        result = {"type": "tool_result", "tool_use_id": id, "content": output}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    if format == "openai-chat":
        call = {"id": id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id, "content": output},
        ]
    if format == "openai-responses":
        return [
            {"type": "function_call", "call_id": id, **function},
            {"type": "function_call_output", "call_id": id, "output": output},
        ]
    call = {"functionCall": {"name": "check", "args": arguments}}
    result = {"functionResponse": {"name": "check", "response": {"output": output}}}
    return [{"role": "model", "parts": [call]}, {"role": "user", "parts": [result]}]
