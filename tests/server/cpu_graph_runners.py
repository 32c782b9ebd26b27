"""An SGLang plugin for tests: requests named `compiled-...` decode in its `CPUGraphRunner`."""

from tests.server.graph_runners import register_runners


def register():
    register_runners("compiled", build)


def build(model_runner, config):
    from sglang.srt.model_executor.cpu_graph_runner import CPUGraphRunner
    from sglang.srt.runtime_context import get_flags

    with get_flags().capture.override(enable_torch_compile=True):
        return None, CPUGraphRunner(model_runner)
