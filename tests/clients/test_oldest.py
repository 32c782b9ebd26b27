"""The frontend, openai and HTTP tests again, on the oldest supported versions of all."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.clients.conftest import LLAMA_URL
from tests.support.docs import ROOT

PYTHON = ROOT / ".venvs/oldest/bin/python"
FILES = (
    *("debug_regions", "faults", "openai", "openai_streams", "privacy", "programs"),
    *("real_server", "schema_forwarding", "transparency", "http"),
)


@pytest.mark.timeout(900)
def test_on_sglang_0_5_2_and_openai_2(llama):
    if not PYTHON.exists():
        pytest.skip("the oldest environment is missing: run `make setup`")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in FILES]
    files += [ROOT / "tests/playback/test_block.py", "-k", "not needs_no_key"]
    done = subprocess.run(
        [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files],
        cwd=ROOT,
        env={**os.environ, LLAMA_URL: llama},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:]
