import pytest

import sgl_otel
from tests.support.docs import examples
from tests.support.recorded import regions


@pytest.mark.usefixtures("openai_backend")
def test_the_guides_examples_run(llama, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", llama)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    request.addfinalizer(lambda: sgl_otel.forward_json_schema(False))
    ours = [code for test, code in examples("docs/prompts.md") if request.node.name in test]
    exec("\n".join(ours), {"__name__": __name__})

    found = {each.name: each for each in regions()}
    assert found.keys() == {"CAPITALS", "COMPARE", "JUDGE"}
    assert found["JUDGE"].generations[0].attributes["sgl.output.valid"]
