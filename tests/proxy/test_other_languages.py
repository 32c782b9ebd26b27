"""curl and node, through the proxy, against llama.cpp's server."""

import json
import shutil
import subprocess

import pytest

from tests.support import llama as llama_cpp
from tests.support.recorded import has

pytestmark = pytest.mark.slow

ASK = {"model": "m", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
ASK |= {"max_tokens": 8, "temperature": 0}
NODE = """
const [url, body] = process.argv.slice(1);
for (const turn of [1, 2, 3]) {
  const headers = {"content-type": "application/json", "x-sgl-region": `NODE${turn}`};
  const response = await fetch(url, {method: "POST", headers, body});
  let text = "";
  for await (const chunk of response.body.pipeThrough(new TextDecoderStream())) text += chunk;
  const events = text.split("\\n").filter((line) => line.startsWith("data: {"));
  const pieces = events.map((line) => JSON.parse(line.slice(6)).choices[0]?.delta.content ?? "");
  console.log(JSON.stringify(pieces.join("")));
}
"""


@pytest.fixture(scope="module")
def proxy(running_proxy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    with llama_cpp.serve(folder / "server.log") as url, running_proxy(url, folder) as started:
        yield started


def run(program, *arguments, given=None):
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed")
    done = subprocess.run([program, *arguments], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_curl(proxy, path):
    asked = {**ASK, "input": ASK["messages"], "max_output_tokens": 8} if "resp" in path else ASK
    options = ["--silent", "--fail", "--noproxy", "*", "--data-binary", "@-"]
    options += ["-H", f"x-sgl-region: café {path}", "-H", "Expect: 100-continue"]
    printed = run("curl", *options, proxy.url + path, given=json.dumps(asked))

    found = proxy.generation(f"café {path}")
    assert (found.status, found.request) == ("ok", asked)
    assert "Paris" in found.completion
    assert found.response == json.loads(printed)


def test_node_streams(proxy):
    url, body = f"{proxy.url}/v1/chat/completions", json.dumps({**ASK, "stream": True})
    printed = run("node", "--input-type=module", "--eval", NODE, url, body).splitlines()

    found = [proxy.generation(f"NODE{turn}") for turn in (1, 2, 3)]
    assert [each.completion for each in found] == list(map(json.loads, printed))
    assert "Paris" in found[0].completion
    assert has(found[0], {"sgl.stream.outcome": "completed", "gen_ai.provider.name": "openai"})
