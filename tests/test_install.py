"""The package as users get it: built, installed elsewhere, and run outside the checkout."""

import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support.docs import ROOT

UV = ROOT / ".tools/uv/bin/uv"
CONSTRAINTS = ROOT / "tests/envs/constraints.txt"
PROGRAM = """
import importlib.util, sgl_otel
assert importlib.util.find_spec("torch") is None
sgl_otel.configure()
with sgl_otel.region("R"), sgl_otel.generation("answer", prompt="the prompt") as gen:
    gen.completion("the completion")
print(sgl_otel.search("R")[0].generations[0].completion, sgl_otel.flush(30).sent)
"""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--wheel", "--out-dir", folder, ROOT)
    (path,) = folder.glob("*.whl")
    return path.as_uri()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_base_install_traces_and_the_all_extra_runs_the_demo(origin, wheel, jaeger, tmp_path):
    url = wheel if origin == "wheel" else f"git+{ROOT.as_uri()}"
    binaries = tmp_path / "venv/bin"
    install = (UV, "pip", "install", "--python", binaries / "python", "--constraint", CONSTRAINTS)
    run(UV, "venv", "--python", sys.executable, binaries.parent)

    run(*install, f"sgl-otel @ {url}")
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_http}
    traced = run(binaries / "python", "-c", PROGRAM, cwd=tmp_path, env=environment)
    assert (traced.stdout, traced.stderr) == ("the completion 2\n", "")
    assert "the prompt" in run(binaries / "sgl-otel", "search", "--json", cwd=tmp_path).stdout
    refused = run(binaries / "sgl-otel", "demo", cwd=tmp_path, status=2)
    advice = "run pip install '.[all]' in a clone of sgl-otel"
    assert refused.stderr == f"sgl-otel: torch is not installed: {advice}\n"

    run(*install, f"sgl-otel[all] @ {url}")
    assert '"capital": "Paris"' in run(binaries / "sgl-otel", "demo", cwd=tmp_path).stdout


def test_the_base_install_resolves_beside_sglangs_pins(wheel, tmp_path):
    # As constraints, since not every index has the GPU kernels that SGLang itself requires.
    pins = [Requirement(line) for line in metadata.requires("sglang") if "extra ==" not in line]
    (tmp_path / "pins.txt").write_text("".join(f"{pin.name}{pin.specifier}\n" for pin in pins))
    resolved = run(
        *(UV, "pip", "compile", "--python", sys.executable, "-c", tmp_path / "pins.txt", "-"),
        input=f"sgl-otel @ {wheel}\nopenai\noutlines\nllguidance\nnumba\n",
    )
    assert {"outlines==0.1.11", "openai==2.8.0"} <= set(resolved.stdout.splitlines())
