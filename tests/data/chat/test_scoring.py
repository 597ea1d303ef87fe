import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_fsdp2_trainer.data.chat.scoring import exact_match, relaxed_match


@pytest.mark.parametrize(
    ("answer", "references", "exact", "relaxed"),
    [
        (" Peru. ", ["peru"], True, True),
        ("Peru", ["Chile", "Peru"], True, True),
        ("It is Peru", ["Peru"], False, False),
        ("105", ["100"], False, True),
        ("1.05", ["1"], False, True),
        ("105.1", ["100"], False, False),
        ("95.2", ["7", "100"], False, True),
        ("-97", ["-100"], False, True),
        ("97", ["-100"], False, False),
        ("0.0", ["0"], False, True),
        ("0.01", ["0"], False, False),
        ("12%", ["0.12"], False, True),
        ("12%", ["12"], False, False),
        ("1e999", ["inf"], False, False),
        ("", ["3"], False, False),
        ("3", [], False, False),
    ],
)
def test_scores(answer, references, exact, relaxed):
    assert (exact_match(answer, references), relaxed_match(answer, references)) == (exact, relaxed)


@given(st.text(), st.text())
def test_a_reference_is_right_among_any_others(reference, other):
    assert exact_match(reference, [other, reference])
    assert relaxed_match(reference, [other, reference])
