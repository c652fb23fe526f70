import numpy as np
import pytest

import samerun
from samerun.storage.text import decode, decode_unicode

TABLE = "step,{}\n1,2.5\n2,2.4\n"
BARS = "\x1b[31mEpoch 0: 17%|█▏   | 1/6 [00:01<00:09, loss=2.5]\x1b[A\r" * 20
WESTERN = ["Größe", "é", "café", "précision", "µs", "°C", "função", "m²", "€", "año", "ç"]
SAVED = [
    *((TABLE.format(word), "cp1252") for word in WESTERN),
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
    assert decode(text.encode() + b"\xe2\x96").text == text + "\ufffd"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("word", ["año", "Größe", "ç"])
def test_many_digits_do_not_outweigh_a_word(word, encoding):
    rows = "".join(f"{step},{1 / step:.4f}\n" for step in range(3, 30_000))
    text = TABLE.format(word) + rows
    assert decode(text.encode(encoding)).text == text


@pytest.mark.parametrize(("stray", "warned"), [(b"", False), (b"50%|\xe2\x96\n", True), (b"caf\xe9\n", True)])
def test_a_stray_byte_far_into_a_log_costs_nothing_else(tmp_path, stray, warned):
    plain = "".join(f"step {step} loss 2.5\n" for step in range(1, 400))
    (tmp_path / "a.log").write_bytes(plain.encode() + stray + "step=400│loss=\u22121.5│lr=0.1\n".encode())
    report = samerun.metrics(tmp_path / "a.log")
    assert report.series["loss"][-1] == [400, -1.5]
    assert ("fit no character" in str(report)) == warned


@pytest.mark.parametrize(("value", "passes"), [("nan", False), ("0.5", True)])
@pytest.mark.parametrize("line", ["step 400 loss 2.5 norm={}│\n", "step 400 norm {}⚠\nstep 400 loss 2.5\n"])
@pytest.mark.parametrize(("start", "encoding"), [(b"\xe2\x96\n", "utf-8"), (b"", "utf-16-le")], ids=["torn", "mixed"])
def test_a_wrong_encoding_hides_no_nan(tmp_path, start, encoding, line, value, passes):
    lines = "".join(f"step {step} loss 2.5 norm=0.5\n" for step in range(1, 400))
    (tmp_path / "good.log").write_text(lines + "step 400 loss 2.5 norm=0.5\n")
    (tmp_path / "a.log").write_bytes(start + lines.encode() + line.format(value).encode(encoding))
    assert samerun.baseline(tmp_path / "good.log", output=tmp_path / "b.json", loss="loss")
    assert bool(samerun.gate(tmp_path / "b.json", tmp_path / "a.log", rtol=0.1)) == passes


@pytest.mark.parametrize("before", ["", BARS])
def test_progress_bars_with_a_torn_character(before):
    assert decode(before.encode() + b"\xe2\x96" + BARS.encode()).text == before + "\ufffd" + BARS


@pytest.mark.parametrize(
    "data",
    [TABLE.format("потери").encode("cp1251"), b"\x96\n" + TABLE.format("précision").encode()],
    ids=["another code page", "torn UTF-8"],
)
def test_a_wrong_guess_is_named_and_changes_no_number(tmp_path, data):
    (tmp_path / "a.csv").write_bytes(data)
    report = samerun.metrics(tmp_path / "a.csv")
    assert list(report.series.values()) == [[[1, 2.5], [2, 2.4]]]
    assert "read as cp1252" in str(report)


def test_colour_codes_are_no_sign_of_a_code_page(tmp_path):
    (tmp_path / "a.log").write_text("\x1b[1mA run that has begun\x1b[0m\n" + "step 1 loss 2.5 lr 0.001\n" * 20)
    assert "cp1252" not in str(samerun.metrics(tmp_path / "a.log"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_formats_that_are_unicode(encoding):
    assert decode_unicode("name: потери".encode(encoding)) == "name: потери"


def test_utf16_that_is_cut_inside_a_character():
    assert decode(TABLE.encode("utf-16")[:-1]).text == TABLE[:-1] + "\ufffd"


@pytest.mark.parametrize("before", [b"", "ééé".encode()])
@pytest.mark.parametrize("endings", [(b"\x81", b"\x8d"), (b"\xe9", b"\xe8"), (b"\x98\x81", b"\x98\x8d")])
def test_diff_tells_any_two_bytes_apart(tmp_path, before, endings):
    for name, ending in zip("ab", endings, strict=True):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "m.npz", w=np.ones(2))
        (tmp_path / name / "config.json").write_bytes(b'{"name": "' + before + ending + b'"}')
    assert samerun.diff(tmp_path / "a", tmp_path / "b").verdict == "fail"
    assert samerun.diff(tmp_path / "a", tmp_path / "a").verdict == "pass"
