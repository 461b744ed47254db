import warnings

import pytest

from optplan import InvalidInput
from optplan.models.common.text_files import read_text

# Short texts with few letters, which a guess from the statistics of prose gets wrong.
TEXTS = [
    "",
    "a",
    "é,1\n",
    "É,1603,64\nÉ1,402,64\n",
    "\u20190,8,64\n",
    "™½,2,64\n",
    "# coding: latin-1\né\n",
    "x\n" * 3000 + "€",
    "name,rows,dim\n€,1000,64\nnaïve™,1,2\n",
]
WIDE = ["用户历史点击序列0,1,64\nимя,50984,64\n", "name\n😀,1\n", "一,1\n"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, name) for text in TEXTS + WIDE for name in UNICODE if text or name != "utf-16"),
        *((text, "cp1252") for text in TEXTS),
        *((f"name\n{text}", name) for text in WIDE for name in ("utf-16-le", "utf-16-be")),
    ],
    ids=lambda value: value[:12],
)
def test_text_reads_back_and_only_a_guess_warns(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert read_text(tmp_path / "file") == text
    assert len(caught) == (encoding == "cp1252" and not text.isascii())


@pytest.mark.parametrize("padding", ["", " "])
def test_an_encoding_that_is_not_ours_is_refused_and_not_taken_for_utf_16(tmp_path, padding):
    (tmp_path / "file").write_bytes(f"name,rows\nユーザー,1\n{padding}".encode("shift-jis"))
    with pytest.raises(InvalidInput, match="save it as UTF-8"):
        read_text(tmp_path / "file")
