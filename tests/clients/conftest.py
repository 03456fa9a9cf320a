import os
import socketserver
import subprocess
import threading
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".venv" / "clients" / "bin"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
}


@pytest.fixture
def tool(tmp_path):
    """Runs an outside tool offline. Requests for any host but loopback go to a proxy that only takes note of them."""
    strays = []

    class Note(socketserver.StreamRequestHandler):
        def handle(self):
            strays.append(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), Note) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        proxies = {
            f"{scheme}_proxy": f"http://127.0.0.1:{proxy.server_address[1]}" for scheme in ("http", "https", "all")
        }
        proxies["no_proxy"] = "127.0.0.1"
        environment = os.environ | OFFLINE | proxies | {name.upper(): value for name, value in proxies.items()}
        environment["HF_DATASETS_CACHE"] = str(tmp_path / "datasets")

        def run(name, *words):
            command = [TOOLS / name, *map(str, words)]
            done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
            return done.stdout

        yield run
        proxy.shutdown()
    assert not strays
