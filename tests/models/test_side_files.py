"""Text files give the same text however they were saved, and nothing is guessed."""

import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qtool.errors import QtoolError
from qtool.models.side_files import decoded_text

ENCODINGS = {
    "utf-8": b"",
    "utf_8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
}


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_any_text_in_any_unicode_encoding(text):
    for encoding, mark in ENCODINGS.items():
        saved = mark + text.replace("\n", "\r\n").encode(encoding)
        assert decoded_text(saved, "file") == text


def test_a_text_that_names_another_encoding_is_still_utf_8():
    text = '<meta charset="iso-8859-1"> café'
    assert decoded_text(text.encode(), "file") == text


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "gb18030"])
def test_a_legacy_encoding_is_refused(encoding):
    with pytest.raises(QtoolError, match="file: it is not UTF-8"):
        decoded_text("Un café au lait, très chaud".encode(encoding), "file")
