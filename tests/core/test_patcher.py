import sys
import types

import pytest
import wrapt

from sgl_otel._core import patcher
from sgl_otel._core.errors import Error, require
from sgl_otel._core.patcher import Add, Integration, Wrap


@pytest.fixture
def library(monkeypatch):
    class Base:
        def inherited(self):
            return "i"

    class Client(Base):
        @classmethod
        def make(cls):
            return cls.__name__

    module = types.ModuleType("library")
    module.Client = Client
    monkeypatch.setitem(sys.modules, "library", module)
    yield module
    patcher.undo("library")


def bracket(original, *args):
    return f"[{original(*args)}]"


TARGETS = [
    Wrap("library", "Client.inherited", bracket),
    Wrap("library", "Client.make", bracket),
    Add("library", "Client.added", 1),
]


def test_applying_twice_and_undoing_once_restores_the_class(library):
    before = dict(vars(library.Client))
    for _ in range(2):
        assert patcher.apply(Integration("library", TARGETS))
    client = library.Client()
    assert (client.inherited(), client.make(), client.added) == ("[i]", "[Client]", 1)
    patcher.undo("library")
    assert dict(vars(library.Client)) == before


@pytest.mark.parametrize(
    ("integration", "reason"),
    [
        (Integration("library", [*TARGETS, Wrap("library", "Client.moved", bracket)]), "moved"),
        (Integration("library", [*TARGETS, Add("builtins", "int.added", 1)]), "immutable"),
        (Integration("library", TARGETS, "wrapt", "<1"), "outside the supported <1"),
    ],
)
def test_an_integration_applies_whole_or_not_at_all(library, integration, reason):
    before = dict(vars(library.Client))
    assert not patcher.apply(integration)
    (status,) = [each for each in patcher.statuses() if each.name == "library"]
    assert dict(vars(library.Client)) == before
    assert reason in status.reason


def test_a_wrapper_on_top_of_ours_is_left_in_place(library):
    patcher.apply(Integration("library", TARGETS))
    wrapt.wrap_function_wrapper(library, "Client.inherited", lambda call, *_: f"<{call()}>")
    assert library.Client().inherited() == "<[i]>"
    patcher.undo("library")
    assert library.Client().inherited() == "<i>"


def test_a_missing_extra_says_what_to_install():
    with pytest.raises(Error, match=r"^absent is not installed: .*'\.\[graph\]' in a .*$"):
        require("absent", "graph")
