import pytest

from sgl_otel.grammar import compiler
from sgl_otel.grammar.cache.memory import MemoryCache
from tests.support.grammars import byte_tokenizer, pretrained


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch, forget):
    """Each test starts with nothing compiled."""
    monkeypatch.setenv("SGL_OTEL_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    return tmp_path / "cache"


@pytest.fixture
def forget(monkeypatch):
    """Empties the memory cache, as a new process would find it."""
    return lambda: monkeypatch.setattr(compiler, "memory", MemoryCache())


@pytest.fixture(scope="session")
def tokenizer():
    return pretrained()


@pytest.fixture(scope="session")
def by_byte():
    return byte_tokenizer()
