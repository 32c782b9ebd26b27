import math
import os
import signal

import pytest
from hypothesis import settings

import sgl_otel
from sgl_otel.cli import scanning

pytest_plugins = ["pytester", "tests.support.jaeger"]

NO_GPU = "no GPU"
SERVER_FIXTURES = {"jaeger", "own_jaeger", "llama", "corpus_in_jaeger"}
OUR_VARIABLES = ("OTEL_", "SGL_OTEL", "SGLANG_GRAPH_DEBUG")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# A developer's own endpoint or data folder must never see the tests' spans.
for name in [name for name in os.environ if name.startswith(OUR_VARIABLES)]:
    del os.environ[name]

# Background jobs ignore SIGINT and `nohup` ignores SIGHUP. The programs that tests send them to
# would inherit that, but do not inherit a handler that does nothing.
for number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

# A scan that a busy machine slows down would print its progress.
scanning._QUIET_SECONDS = math.inf

# Workers share the cores, and torch's own threads would only contend for them.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_grammar_cache(tmp_path_factory):
    os.environ["SGL_OTEL_CACHE_DIR"] = str(tmp_path_factory.mktemp("grammars"))


@pytest.fixture
def tracing(tmp_path):
    """Tracing on, into the data folder that this yields."""
    directory = tmp_path / "data"
    sgl_otel.configure(directory=directory)
    yield directory
    sgl_otel.shutdown()


@pytest.fixture(autouse=True)
def _tracing_off_afterwards():
    yield
    sgl_otel.shutdown()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that need a server, and keep tests that share one on the same worker."""
    for item in items:
        if SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
        if not item.get_closest_marker("xdist_group"):
            shares_servers = "pair" in item.fixturenames
            group = "pair" if shares_servers else f"{item.path.parent.name}.{item.path.stem}"
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip(NO_GPU)


def _fail_skips_in_ci(report):
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and os.environ.get("CI") == "true" and NO_GPU not in report.longrepr[-1]:
        report.outcome = "failed"
        report.longrepr = f"Only GPU tests may be skipped under CI=true. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skips_in_ci((yield))
