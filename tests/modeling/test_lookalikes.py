import pytest

from tffrun.modeling import survey


@pytest.mark.parametrize("other", ["AT HOME", "at home.", "at  home", "\uff41t home"])
def test_values_that_differ_only_in_spelling_are_pointed_out(other, caplog):
    survey.point_out_lookalikes("The label", ["at home", "away", other])

    assert f"'at home' and {other!r} count as different" in caplog.text
