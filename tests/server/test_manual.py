"""The examples in the server guide and the deployment page."""

import os
import re
import socket
import subprocess
import time

import pytest

import sgl_otel
from tests.server.reading import find
from tests.support.docs import ROOT, blocks
from tests.support.jaeger import BINARY, free_ports
from tests.support.programs import cli, python

GUIDE_URL = "http://localhost:30000"


def fenced(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)


def test_the_guides_client_runs(server, tmp_path):
    program = tmp_path / "example.py"
    program.write_text(blocks("docs/server.md")[0].replace(GUIDE_URL, server.url))
    printed = python(program, cwd=server.data.parent).stdout
    find("COLOUR", server.data, steps=1)
    assert re.search(r"torch.Size\(\[\d+, 576\]\)", printed)


def test_the_guides_curl_names_a_region(server):
    (script,) = [block for block in fenced("docs/server.md", "sh") if "curl" in block]
    curl, *commands = script.replace(GUIDE_URL, server.url).split("\nsgl-otel ")
    variables = {**os.environ, "no_proxy": "127.0.0.1"}
    assert "Paris" in subprocess.check_output(["sh", "-ec", curl], env=variables, text=True)
    find("HELLO", server.data)
    search, why = (cli(*each.split(), "--source", server.data, check=False) for each in commands)
    assert "HELLO" in search.stdout
    assert why.stdout.startswith("cause: parameters.")
    assert "max_new_tokens" in why.stdout


def test_the_collector_keeps_every_failed_trace(jaeger, tmp_path, name):
    if not BINARY.exists():
        pytest.skip("no Jaeger binary: install Go and run `make .tools/jaeger`")
    (port,) = free_ports(1)
    configuration = tmp_path / "collector.yaml"
    no_metrics_port = "  telemetry: {metrics: {level: none}}\n"
    configuration.write_text(fenced("docs/deployment.md", "yaml")[0] + no_metrics_port)
    variables = {"LISTEN": f"127.0.0.1:{port}", "WAIT": "1s", "BACKEND": jaeger.otlp_http}
    collector = subprocess.Popen([BINARY, "--config", configuration], env=variables)
    try:
        while collector.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        sgl_otel.configure(directory=tmp_path, endpoint=f"http://127.0.0.1:{port}")
        for _ in range(200):
            with sgl_otel.region(f"{name}-ok"):
                pass
        with pytest.raises(ValueError, match="bad"), sgl_otel.region(name):
            raise ValueError("bad")
        assert find(name, jaeger.query_url, requests=0).status == "error"
        assert len(sgl_otel.search(f"{name}-ok", source=jaeger.query_url, limit=None)) < 60
    finally:
        collector.terminate()
        collector.wait()
