"""`ebbtide serve` as a process, and an upstream for it on a loopback port."""

import os
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web

PATIENCE = 120


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def gateway(folder, upstream, *arguments, workers=1):
    """Gives its URL and its process. Its log must hold no traceback when it has stopped."""
    port, log = free_port(), folder / "gateway.log"
    command = [sys.executable, "-m", "ebbtide", "serve", "--upstream", upstream, "--port", str(port)]
    command += ["--workers", str(workers), *arguments]
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=os.environ, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE
        while (text := log.read_text()).count("startup complete") < workers or "running on" not in text:
            assert server.poll() is None and time.monotonic() < deadline, text
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}", server
    finally:
        server.terminate()
        server.wait(PATIENCE)
    assert "Traceback" not in log.read_text(), log.read_text()


@asynccontextmanager
async def upstream(port, handler):
    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=1_024).start()
    try:
        yield
    finally:
        await runner.cleanup()
