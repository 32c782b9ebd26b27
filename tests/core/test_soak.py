import pytest

from tests.support.docs import ROOT
from tests.support.programs import python


@pytest.mark.slow
def test_random_programs_do_the_same_with_tracing_on_and_lose_no_span_uncounted():
    done = python("-m", "tests.core.soak", "--programs", 60, cwd=ROOT, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert done.stdout.startswith("60 programs")
