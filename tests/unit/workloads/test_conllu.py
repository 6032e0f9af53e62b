import contextlib
import gzip
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalkit import InputError
from evalkit.workloads import conllu
from evalkit.workloads.conllu import Token, read_conllu

TEXT = """\
# text = of the
1-2\tdel\t_\t_\t_\t_\t_\t_\t_\t_
1\tde\tde\tADP\t_\t_\t2\tcase\t_\t_
2\t10 000\u2028\t_\tNUM\t_\tCase=Nom|Case=Acc|A=b=c\t0\troot\t_\t_
2.1\tgap\t_\t_\t_\t_\t_\t_\t_\t_


1\t#é\t_\tSYM\t_\t_\t0\troot\t_\t_"""
SENTENCES = [
    [
        Token("de", {"UPOS": "ADP"}),
        Token("10 000\u2028", {"UPOS": "NUM", "Case": "Nom,Acc", "A": "b=c"}),
    ],
    [Token("#é", {"UPOS": "SYM"})],
]


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        (TEXT + "\n\n\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", " \r").encode(),
    ],
    ids=["plain", "bom", "crlf utf-16", "cr"],
)
def test_files_are_read_as_people_save_them(tmp_path, saved):
    (tmp_path / "t").write_bytes(saved)
    assert read_conllu(tmp_path / "t") == SENTENCES
    assert read_conllu(tmp_path / "t", 1) == SENTENCES[:1]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (TEXT.replace("\tcase", "").encode(), r"t, line 3: .*10 fields.*has 9"),
        (TEXT.replace("2.1", "two").encode(), r"t, line 5: .*number"),
        (TEXT.replace("Case=Acc", "Acc").encode(), r"t, line 4: .*Name=Value"),
        (TEXT.encode("latin-1", "ignore"), r"t, line 8: not UTF-8"),
        (gzip.compress(TEXT.encode()), "Unpack the file"),
        (b"# nothing\n", "no sentences"),
    ],
    ids=range(6),
)
def test_a_malformed_line_is_reported_with_its_file_and_number(tmp_path, saved, message):
    (tmp_path / "t").write_bytes(saved)
    with pytest.raises(InputError, match=message):
        read_conllu(tmp_path / "t")


def test_a_file_past_the_limit_is_refused(tmp_path):
    (tmp_path / "t").touch()
    os.truncate(tmp_path / "t", conllu.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        read_conllu(tmp_path / "t")


@given(
    st.integers(0, len(TEXT)),
    st.integers(0, 9),
    st.binary(max_size=6) | st.text("\t\n-.|=_1²", max_size=4).map(str.encode),
)
def test_any_damage_gives_sentences_or_an_input_error(tmp_path, at, cut, junk):
    (tmp_path / "t").write_bytes(TEXT.encode()[:at] + junk + TEXT.encode()[at + cut :])
    with contextlib.suppress(InputError):
        assert all(read_conllu(tmp_path / "t"))
