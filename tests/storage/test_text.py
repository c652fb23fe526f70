import numpy as np
import pytest

import samerun
from samerun.storage.text import decode

TABLE = "step,{}\n1,2.5\n2,2.4\n"
BARS = "\x1b[31mEpoch 0: 17%|█▏   | 1/6 [00:01<00:09, loss=2.5]\x1b[A\r" * 20
WESTERN = ["Größe", "é", "café", "précision", "µs", "°C", "função", "m²", "€", "año"]
SAVED = [
    *((TABLE.format(word), "cp1252") for word in WESTERN),
    *((TABLE.format(word), "cp1251") for word in ("потери", "шаг,точность")),
    *(
        (text, encoding)
        for text in (TABLE.format("Größe"), TABLE.format("损失"), BARS)
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")
    ),
    (TABLE.format("loss"), "utf-16-be"),
]


@pytest.mark.parametrize(("text", "encoding"), SAVED, ids=range(len(SAVED)))
def test_reads_what_was_saved(text, encoding):
    assert decode(text.encode(encoding)).text == text


def test_utf8_that_is_cut_inside_a_character():
    text = "dt=5µs\ndt=6µs\n"
    assert decode(text.encode() + b"\xe2\x96", "replace").text == text + "\ufffd"


@pytest.mark.parametrize(("word", "encoding"), [("año", "cp1252"), ("Größe", "cp1252"), ("потери", "cp1251")])
def test_many_digits_do_not_outweigh_a_word(word, encoding):
    text = TABLE.format(word) + "".join(f"{step},{1 / step:.4f}\n" for step in range(3, 2000))
    assert decode(text.encode(encoding)).text == text


def test_utf8_with_a_torn_character():
    assert decode(BARS.encode() + b"\xe2\x96" + BARS.encode(), "replace").text == BARS + "\ufffd" + BARS


def test_a_guessed_code_page_is_named(tmp_path):
    (tmp_path / "a.csv").write_bytes(TABLE.format("потери").encode("cp1251"))
    report = samerun.metrics(tmp_path / "a.csv")
    assert list(report.series) == ["потери"] and "read as cp1251" in str(report)


def test_utf16_that_is_cut_inside_a_character():
    assert decode(TABLE.encode("utf-16")[:-1], "replace").text == TABLE[:-1] + "\ufffd"


@pytest.mark.parametrize("before", [b"", "ééé".encode()])
@pytest.mark.parametrize("endings", [(b"\x81", b"\x8d"), (b"\xe9", b"\xe8"), (b"\x98\x81", b"\x98\x8d")])
def test_diff_tells_any_two_bytes_apart(tmp_path, before, endings):
    for name, ending in zip("ab", endings, strict=True):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "m.npz", w=np.ones(2))
        (tmp_path / name / "config.json").write_bytes(b'{"name": "' + before + ending + b'"}')
    assert samerun.diff(tmp_path / "a", tmp_path / "b").verdict == "fail"
    assert samerun.diff(tmp_path / "a", tmp_path / "a").verdict == "pass"
