"""Programs that know nothing of ebbtide outgrow a real llama-server, through `ebbtide serve`."""

import json
import os
import shutil
import subprocess

import anyio
import pytest

import ebbtide
from support.llama import HOME, WINDOW, require_server, serving, write_model
from support.served import PATIENCE, gateway

QWEN, STEPS = "Qwen-Qwen2.5-7B-Instruct", 12
CALLING = ['<tool_call>\n{"name": "bash", "argu', 'ments": {"command": "seq 1', '000 1120"}}\n</tool_call>']
NODE_CLIENT = """
const messages = [{role: "user", content: "Count."}];
const tools = [{type: "function", function: {name: "bash", parameters: {type: "object"}}}];
for (let step = 0; step < STEPS; step++) {
  const response = await fetch(`${process.argv[1]}/v1/chat/completions`, {
    method: "POST",
    headers: {"content-type": "application/json", authorization: "Bearer none"},
    body: JSON.stringify({model: "local", max_tokens: 100, messages, tools}),
  });
  if (!response.ok) process.exit(3);
  const {message} = (await response.json()).choices[0];
  const content = Array.from({length: 120}, (_, line) => step * 1000 + line).join("\\n");
  messages.push(message, {role: "tool", tool_call_id: message.tool_calls[0].id, content});
}
""".replace("STEPS", str(STEPS))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    require_server()
    with serving(write_model(tmp_path_factory.mktemp("llama") / "caller.gguf", CALLING), QWEN) as url:
        yield url


async def only_status(store):
    async with ebbtide.Runtime(store, read_only=True) as runtime:
        [id] = await runtime.conversations()
        return await (await runtime.get(id)).status()


def node(url):
    command = [
        shutil.which("node") or pytest.skip("needs Node.js"),
        "--input-type=module",
        "-e",
        NODE_CLIENT,
        url,
    ]
    return subprocess.run(command, timeout=PATIENCE).returncode


def test_a_client_in_javascript(llama, tmp_path):
    assert node(llama) == 3  # alone, it outgrows the window
    with gateway(tmp_path, llama, "--window", str(WINDOW)) as (url, _):
        assert node(url) == 0
    status = anyio.run(only_status, tmp_path / "ebbtide-gateway.db")
    assert status.messages == 2 * STEPS and status.compactions


def test_mini_swe_agent(llama, tmp_path):
    with gateway(tmp_path, llama, "--window", str(WINDOW)) as (url, _):
        environment = {
            **dict.fromkeys(("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"), "True"),
            **{name: os.environ[name] for name in ("PATH", "TIKTOKEN_CACHE_DIR")},
            "HOME": str(tmp_path),
            "MSWEA_CONFIGURED": "1",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "OPENAI_API_KEY": "none",
            "OPENAI_BASE_URL": f"{url}/v1",
        }
        command = [
            HOME / "agent" / "bin" / "mini",
            "-m",
            "openai/local",
            "-t",
            "Count.",
            "-y",
            "--exit-immediately",
        ]
        command += [
            "-c",
            "mini.yaml",
            "-c",
            f"agent.step_limit={STEPS}",
            "--agent-class",
            "default",
            "-o",
            "run.json",
        ]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=PATIENCE
        )
    assert done.returncode == 0, done.stderr
    run = json.loads((tmp_path / "run.json").read_text())
    assert run["info"]["model_stats"]["api_calls"] == STEPS and "checkpoint" not in json.dumps(
        run["messages"]
    )
    status = anyio.run(only_status, tmp_path / "ebbtide-gateway.db")
    assert status.messages == 2 * STEPS and status.compactions
