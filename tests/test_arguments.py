"""What every command does with its flags."""

import pytest

from sgl_otel.cli import main


@pytest.mark.parametrize(
    "words",
    [
        ["search", "--region", "A", "--region", "B"],
        ["search", "--source=a", "--source=b"],
        ["show", "last", "--source", "a", "--source", "b"],
        ["export", "last", "-o", "a.zip", "--output", "b.zip"],
        ["prune", "--older-than", "1d", "--older-than", "1s"],
        ["dump", "show", "last", "--step", "1", "--step", "2"],
    ],
)
def test_a_flag_that_takes_one_value_is_refused_with_two(words, capsys):
    with pytest.raises(SystemExit) as ended:
        main(words)
    assert (ended.value.code, "more than once" in capsys.readouterr().err) == (2, True)
