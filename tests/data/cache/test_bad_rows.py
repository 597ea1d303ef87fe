import pytest

from hf_fsdp2_trainer.data.cache.bad_rows import UndecodableRows
from hf_fsdp2_trainer.runtime.errors import UserError


def test_without_skip_the_first_bad_row_stops_the_run():
    bad = UndecodableRows(100, skip=False)
    bad.add({})
    with pytest.raises(UserError, match=r"line 4: cut\nFix the row, or set data.on_bad_row=skip"):
        bad.add({7: "line 8: cut", 3: "line 4: cut"})


def test_a_row_counts_once_however_many_epochs_meet_it(capsys):
    bad = UndecodableRows(40, skip=True)
    for _ in range(3):
        bad.add({7: "line 8: cut", 3: "line 4: cut"})
    assert capsys.readouterr().err.count("skipped") == 2
    assert [index for index in range(40) if index in bad] == [3, 7]
    with pytest.raises(UserError, match=r"3 of 40 rows could not be decoded, which is over 5%"):
        bad.add({9: "line 10: cut"})
