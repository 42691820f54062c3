import csv
import gzip
import io
import json
import os
import sys
import tracemalloc
import types
from collections import Counter, deque

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from qatkit import QuantizationError, QuantizationWarning
from qatkit.jobs.reading import labels, lines, texts
from qatkit.jobs.reading.columns import ColumnNames
from qatkit.jobs.reading.media import photos
from qatkit.jobs.reading.samples import Sample, random_subset

ROWS = [("a café, they said", "1"), ('"so" good; really', "0"), ("NA", "1"), ("it’s dull", "0"), ("null", "0")]


def table(header=("sentence", "label"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows] if header else rows)
    return text.getvalue()


def read(tmp_path, content, name="data.csv", wanted=ColumnNames(), encoding=None):  # noqa: B008
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    found = texts.read(lines.TextFile(tmp_path / name, encoding), wanted, tokens=8)
    return [(*sample.content, sample.label) for sample in found]


def as_parquet(objects):
    parquet.write_table(pyarrow.Table.from_pylist(objects), data := io.BytesIO(), row_group_size=2)
    return data.getvalue()


OBJECTS = [{"text": text, "label": int(label)} for text, label in ROWS]
FOOTERS = ("Total,", "TOTAL,2", "Summe:", "5 rows", ",\nGrand total,2\nSource: a survey")
TITLES = ("Reviews", "Reviews,", "Title,SST sample", "Exported by Bob, 2024", "one, two, three")
FORMS = {
    "clean.csv": table(),
    **{f"{name}.csv": table().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "crlf.csv": table(lineterminator="\r\n"),
    "cr.CSV": table(lineterminator="\r"),
    "semicolons.csv": table(delimiter=";"),
    "announced.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "blank.csv": "\n" + table(lineterminator="\n,\n\n"),
    "title.csv": "Reviews, 2024\n\n" + table(),
    "padded-title.csv": "Reviews,\n,\n" + table(),
    "case.csv": table((" TEXT ", "Class")),
    "other-names.csv": table(("Satz", "Klasse")),
    "other-names-title.csv": "Meine Daten\n" + table(("Satz", "Klasse"), delimiter=";"),
    **{f"{title}.csv": f"{title}\n" + table(("Satz", "Klasse")) for title in TITLES},
    "numbered.csv": table(("0", "1")),
    "no-header.csv": table(None),
    "index.csv": table(("", "label", "review"), [(i, label, text) for i, (text, label) in enumerate(ROWS)]),
    "joined.csv": table(rows=ROWS[:2]) + "\ufeff" + table(rows=ROWS[2:]),
    "quoted.tsv": table(delimiter="\t"),
    "raw.tsv": table(delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None),
    "unicode-text.txt": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    **{f"footer{i}.csv": table() + footer for i, footer in enumerate(FOOTERS)},
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '" , "').replace('"\n', '" \n'),
    "packed.csv.gz": gzip.compress(table(delimiter=";").encode("utf-16"), mtime=0),
    "packed.json.GZ": gzip.compress(json.dumps(OBJECTS).encode(), mtime=0),
    "packed.jsonl": gzip.compress("\n".join(map(json.dumps, OBJECTS)).encode(), mtime=0),
    "clean.parquet": as_parquet(OBJECTS),
    "array.json": json.dumps(OBJECTS),
    "array.txt": json.dumps(OBJECTS, indent=2, ensure_ascii=False).encode("utf-16"),
    "array.jsonl": "[" + ",\n".join(map(json.dumps, OBJECTS)) + "]",
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "columns.json": json.dumps({key: {i: row[key] for i, row in enumerate(OBJECTS)} for key in ("text", "label")}),
    "mixed.jsonl": "\n".join(json.dumps({("text", "Review")[i % 2]: t, "y": y}) for i, (t, y) in enumerate(ROWS)),
    "clean.jsonl": "\n\n".join(json.dumps({"id": t, "Text": t, "label": int(label)}) for t, label in ROWS),
}


@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
@pytest.mark.parametrize("name", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(tmp_path, FORMS[name], name) == ROWS


def test_one_column_and_plain_text_keep_their_commas(tmp_path):
    prose = "well, yes\n\nno, text\r\nNA\nwell, no"
    expected = [("well, yes", None), ("no, text", None), ("NA", None), ("well, no", None)]
    assert read(tmp_path, prose, "lines.txt") == read(tmp_path, f"Text\n{prose}") == expected


def test_pairs_named_columns_and_other_encodings(tmp_path):
    assert read(tmp_path, "premise,hypothesis,label\na,b,1") == [("a", "b", "1")]
    assert read(tmp_path, "text,x,z\na,b,1", wanted=ColumnNames(["X"], "z")) == [("b", "1")]
    assert read(tmp_path, "text\nхорошо".encode("cp1251"), encoding="cp1251") == [("хорошо", None)]
    with pytest.warns(QuantizationWarning, match="Windows-1252"):
        read(tmp_path, FORMS["cp1252.csv"])


@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["a word", "costs €5", "un año", "Größe", "it’s “so” – œuvre…", "Þetta er góð"])
def test_a_tiny_file_is_not_taken_for_another_encoding(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding), "a.txt") == [(text, None)]


def test_ctrl_z_ends_a_file_from_dos(tmp_path):
    assert read(tmp_path, b"plain\r\n\x1a", "a.txt") == [("plain", None)]
    with pytest.warns(QuantizationWarning, match="Windows-1252"):
        assert read(tmp_path, b"caf\xe9\r\n" * 20 + b"\x1a", "a.txt") == [("café", None)] * 20


def test_an_accent_beyond_what_is_detected_is_right_or_named(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_DETECTED", 1000)
    text = "plain words\n" * 200 + "café\n"
    for encoding in ("utf-8", "utf-16-le"):
        assert read(tmp_path, text.encode(encoding), "a.txt")[-1] == ("café", None)
    with pytest.raises(QuantizationError, match=r"line 201: .*--encoding, such as cp1252"):
        read(tmp_path, text.encode("cp1252"), "a.txt")
    assert read(tmp_path, text.encode("cp1252"), "a.txt", encoding="cp1252")[-1] == ("café", None)


def test_a_stray_byte_in_utf_8_is_found_as_the_warning_says(tmp_path):
    content = table().encode() + b"caf\xe9,1\n"
    with pytest.warns(QuantizationWarning, match="--encoding utf-8 to find the line"):
        read(tmp_path, content)
    with pytest.raises(QuantizationError, match="line 7: this is not text in utf-8"):
        read(tmp_path, content, encoding="utf-8")


def test_a_json_array_may_be_one_line_beyond_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 100)
    assert read(tmp_path, json.dumps(OBJECTS * 1000), "a.json") == ROWS * 1000


def test_a_header_and_a_footer_are_no_samples(tmp_path):
    sentences = [("it is good", None), ("it is, well, bad", None), ("so so, really", None)]
    column = "\n".join(text for text, _ in sentences)
    with pytest.warns(QuantizationWarning, match="taking 'Satz' as the header"):
        assert read(tmp_path, f"Satz\n{column}") == sentences
    assert read(tmp_path, f"text\nSatz\n{column}") == [("Satz", None), *sentences]
    assert read(tmp_path, "good\nbad\nvery dull") == [("good", None), ("bad", None), ("very dull", None)]
    with pytest.warns(QuantizationWarning, match="footer, from line 5 on: 'Total'"):
        assert read(tmp_path, f"text\n{column}\nTotal") == sentences
    for kept in (("total", "1"), ("Note: it is long", None)):
        assert read(tmp_path, table(rows=[ROWS[0], kept, *ROWS[1:]]))[1] == kept
    assert read(tmp_path, table(rows=[*ROWS, ("no label", "")]))[-1] == ("no label", None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table() + "one, two,1\n", "line 7: it has 3 fields"),
        ("a.csv", table() + '"open,1\nnext,0\n', "line 7: a quote"),
        ("a.csv", "left,right\nsome words,other words", "--text-column"),
        ("a.xlsx", b"PK\x03\x04", "spreadsheet"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2: it is not JSON"),
        ("a.json", '[{"text": "a"},\n{"text": }]', "line 2: it is not JSON"),
        ("a.json", '[{"text": "a"}, 1]', "record 2: it is no object"),
        ("a.json", json.dumps(["x" * 200_000]), "a record has over 100 characters"),
        ("a.gz", gzip.compress(table().encode(), mtime=0)[:-9], "is damaged"),
        ("a.gz", gzip.compress(b"\n" * 25_000_000, mtime=0), "over 300 times its size"),
        ("a.parquet", as_parquet(OBJECTS)[:-9], "is damaged"),
        ("a.txt", "short\n" + "x" * 200, "line 2: it has over 100 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_or_damaged_is_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(lines, "LONGEST_LINE", 100)
    with pytest.raises(QuantizationError, match=f"{name}.*{message}"):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title,abstract\nshort,a much longer text", "'abstract' holds more"),
        ("a.jsonl", '{"id": "a", "chat": [{"role": "user", "content": "hello there"}]}', "taking the column 'chat'"),
        ("a.csv", "1,well, yes\n0,no\n1,so, so, so", "delimiter"),
    ],
)
def test_a_doubtful_reading_is_said(tmp_path, name, content, message):
    with pytest.warns(QuantizationWarning, match=message):
        read(tmp_path, content, name)


def test_copies_do_not_crowd_out_other_samples():
    copies = [Sample((str(i % 50),), None, str(i % 50)) for i in range(1000)]
    assert len({sample.identity for sample in random_subset(copies, 40).samples}) == 40
    assert set(Counter(sample.identity for sample in random_subset(copies, 100).samples).values()) == {2}


def test_splits_and_wrappers_are_no_classes(tmp_path):
    for name in ("cover.jpg", "pets/train/cat/a.jpg", "pets/Val/dog/b.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert {sample.label for sample in photos.read(tmp_path)} == {None, "cat", "dog"}


def test_a_class_may_have_the_name_of_a_split(tmp_path):
    for name in ("car", "train"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jpg").touch()
    assert {sample.label for sample in photos.read(tmp_path)} == {"car", "train"}


@pytest.mark.parametrize(
    ("layout", "classes"),
    [
        ("train/cat=cat val/dog=dog annotations/notes.txt README.md empty/more/a.xml", ""),
        ("train/cat=cat train/dog=dog val/cat=cat previews= extra/dog=dog", ""),
        ("train/cat=cat train/dog=dog previews=", ""),
        ("train/cat=cat test= previews=", ""),
        ("train/cat=cat other/dog=dog", "cat dog"),
        ("fold1/cat=cat fold2/dog=dog", "cat dog"),
        ("train= val=", "car train"),
        ("train/car=car train/train=train val/train=train", ""),
        ("train/car=car train/train=train val/train=train", "car train"),
        ("train/car=car train/train=train", "car train"),
        ("car=car train=train docs/notes.txt", ""),
        ("car=car train=train test=test", ""),
        ("car/day=car car/night=car train/day=train train/night=train", ""),
        ("car=car train/steam=train train/diesel=train", "car train"),
        ("train=train", "car train"),
        ("cat/train=cat cat/val=cat dog/train=dog", ""),
        ("cat/day=cat cat/night=cat", "cat dog"),
        ("zip/pets/images/Training_Set/cat=cat zip/pets/images/val2017/dog=dog zip/docs/a.txt", ""),
        ("seg_train/seg_train/cat=cat seg_test/seg_test/dog=dog", ""),
        ("train/cat/images=cat train/dog/images=dog test/images=", ""),
    ],
)
def test_an_image_gets_the_label_that_a_person_would_give(tmp_path, layout, classes):
    """``folder=label`` is a folder with an image, and anything else is a stray file."""
    expected = {}
    for name, is_folder, label in (entry.partition("=") for entry in layout.split()):
        path = tmp_path / name / "a.jpg" if is_folder else tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        expected |= {path: label or None} if is_folder else {}
    found = photos.read(tmp_path, [[name] for name in classes.split()])
    assert {sample.content: sample.label for sample in found} == expected


def json_lines(records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
@pytest.mark.parametrize(
    ("early", "late", "wanted", "expected"),
    [
        ({"text": "a"}, {"text": "b", "label": 1}, ColumnNames(), ("b", "1")),
        ({"text": "a"}, {"text": "b", "note": 1, "stars": 2}, ColumnNames(label="Stars"), ("b", "2")),
        ({"text": "a", "stars": None}, {"text": "b", "stars": 2}, ColumnNames(), ("b", "2")),
        ({"source": "a crawl"}, {"text": "b", "label": 0}, ColumnNames(), ("b", "0")),
        ({"text": "a"}, {"Satz": "b", "y": 0}, ColumnNames(["Satz"]), ("b", "0")),
        ({"premise": "a"}, {"premise": "b", "hypothesis": "c", "label": 1}, ColumnNames(), ("b", "c", "1")),
        ({"Satz": "a text", "y": 1}, {"Satz": "b", "y": 0, "note": "a long remark" * 10}, ColumnNames(), ("b", "0")),
    ],
)
def test_a_json_key_counts_wherever_it_first_appears(tmp_path, early, late, wanted, expected):
    assert read(tmp_path, json_lines([early] * 500 + [late] * 2), "a.jsonl", wanted)[-1] == expected


def test_json_lines_without_the_text_are_counted_aloud(tmp_path):
    with pytest.warns(QuantizationWarning, match="no key 'text': 2, from line 2 on"):
        assert read(tmp_path, json_lines([{"text": "a"}, {"id": 1}, {"id": 2, "y": 0}]), "a.jsonl") == [("a", None)]


def test_a_new_json_key_on_every_line_takes_no_more_memory(tmp_path):
    def peak(count):
        records = [{"text": "a", f"key{i}": i} for i in range(count)]
        (tmp_path / "a.jsonl").write_text(json_lines([*records, {"text": "b", "label": 1}]))
        tracemalloc.start()
        last = deque(texts.read(lines.TextFile(tmp_path / "a.jsonl", "utf-8"), ColumnNames(), tokens=8), 1)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert last[0].label == "1"
        return used

    assert peak(500) * 1.5 > peak(4000)


@pytest.mark.slow
def test_a_sorted_table_is_sampled_evenly_in_fixed_memory(tmp_path):
    def peak(count):
        (tmp_path / "a.csv").write_text(table(rows=[(f"text {i}", 2 * i // count) for i in range(count)]))
        file = lines.TextFile(tmp_path / "a.csv", "utf-8")
        tracemalloc.start()
        drawn = random_subset(texts.read(file, ColumnNames(), tokens=8), 100)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert drawn.total == count
        assert 30 < sum(sample.label == "1" for sample in drawn.samples) < 70
        return used

    assert peak(20_000) < 1.5 * peak(2500)


@pytest.mark.parametrize(
    ("given", "classes", "expected"),
    [
        (["0", "1.0e+00"] * 5 + ["-1"], [["bad"], ["good"]], [0, 1] * 5 + [None]),
        (["c++", "C"], [["C"], ["C++"]], [1, 0]),
        (["1", "2 Stars"], [["1 star"], ["2 stars"]], [0, 1]),
        (["Good", " BAD", "goo", "LABEL_0", "true"], [["bad"], ["good"]], [1, 0, 1, 0, 1]),
        (["1", "2"], [["2"], ["1"]], [1, 0]),
        (["great_white", "n01"], [["shark", "great white"], ["tench", "n01"]], [0, 1]),
    ],
)
def test_labels_find_their_outputs(given, classes, expected):
    assert list(map(labels.match(Counter(given), classes, 2).get, given)) == expected


def test_labels_are_never_guessed_silently():
    with pytest.warns(QuantizationWarning, match="sorted order"):
        assert labels.match(Counter(dog=1, cat=1), [], 2) == {"cat": 0, "dog": 1}
    with pytest.warns(QuantizationWarning, match="no class 'awful'.*'bad', 'good'"):
        assert labels.match(Counter(good=1, awful=1), [["bad"], ["good"]], 2) == {}
    with pytest.warns(QuantizationWarning, match="'Total', so those samples do not count"):
        assert labels.match(Counter(good=20, Total=1), [["bad"], ["good"]], 2) == {"good": 1}
    for shifted in (Counter({"1": 20, "2": 1}), Counter({"-1.0": 5, "1.0": 5, "NA": 1})):
        with pytest.warns(QuantizationWarning, match="not measured"):
            assert labels.match(shifted, [["bad"], ["good"]], 2) == {}


@pytest.mark.filterwarnings("error")
def test_the_float_model_shows_the_order_of_labels():
    def predicting(outputs):
        return lambda: [*outputs.items()] * 20 + [(next(iter(outputs)), 1)]

    assert labels.match(Counter(cat=1, dog=1), [], 2, predicting({"cat": 0, "dog": 1})) == {"cat": 0, "dog": 1}
    assert labels.match(Counter("01"), [], 2, predicting({"0": 1, "1": 1})) == {"0": 0, "1": 1}
    for order, classes in (({"ham": 1, "spam": 0}, []), ({"0": 2, "1": 1, "2": 0}, [["no"], ["maybe"], ["yes"]])):
        with pytest.warns(QuantizationWarning, match="another order"):
            assert labels.match(Counter(order.keys()), classes, len(order), predicting(order)) == order
    with pytest.warns(QuantizationWarning, match="1 is its output 3"):
        (sample,) = labels.with_tags_aligned([Sample((), "0 1 3 2", "")], 4, predicting({"0": 0, "1": 3, "2": 2}))
    assert sample.label == "0 3 1 2"


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_a_sensors_values_in_a_16_bit_tiff_fill_the_range(tmp_path, bits):
    for name, value in (("bright", 2**bits - 1), ("dark", (2**bits - 1) // 51)):
        Image.fromarray(np.full((2, 2), value, np.uint16)).save(tmp_path / f"{name}.tif")
    found = photos.readable(sorted(photos.read(tmp_path)))
    assert [photos.load(s.content, "L", white=s.white).getpixel((0, 0)) for s in found] == [255, 5]
    assert photos.load(tmp_path / "bright.tif", "L").getpixel((0, 0)) == 255


def test_photos_are_read_as_a_viewer_shows_them(tmp_path):
    grey = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
    grey[0, 0] = 255
    clean, exif = Image.fromarray(grey).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    clear = clean.convert("RGBA")
    clear.putpixel((0, 0), (9, 9, 9, 0))
    for name, image, options in (
        ("grey.PNG", Image.fromarray(grey), {}),
        ("deep.png", Image.fromarray(grey.astype(np.uint16) * 257), {}),
        ("float.tif", Image.fromarray(grey / np.float32(255)), {}),
        ("print.TIF", clean.convert("CMYK"), {}),
        ("alpha.png", clear, {}),
        ("palette.gif", Image.fromarray(grey), {}),
        ("turned.png", clean.rotate(90, expand=True), {"exif": exif}),
        ("misnamed.jpg", clean, {"format": "PNG"}),
    ):
        image.save(tmp_path / name, **options)
        assert np.array_equal(photos.load(tmp_path / name, "RGB"), clean), name


def test_strays_are_ignored_and_unreadable_photos_named(tmp_path, monkeypatch):
    folder = tmp_path / "unzipped" / "cat"
    (folder / "more").mkdir(parents=True)
    (folder / "loop").symlink_to(folder.parent)
    for name, side in (("a.JPG", 8), ("more/b.webp", 8), ("huge.png", 20), ("cut.jpg", 8)):
        Image.effect_noise((side, side), 50).save(folder / name)
    (folder / "cut.jpg").write_bytes((folder / "cut.jpg").read_bytes()[:-30])
    for name in ("Thumbs.db", "._a.JPG", "notes.txt"):
        (folder / name).write_text("stray")
    monkeypatch.setattr(photos, "MOST_PIXELS", 100)
    with pytest.warns(QuantizationWarning) as caught:
        kept = photos.readable(sorted(photos.read(tmp_path)))
    assert [(sample.content.name, sample.label) for sample in kept] == [("a.JPG", "cat"), ("b.webp", "cat")]
    cut, huge = (str(warning.message) for warning in caught)
    assert "cut.jpg" in cut
    assert "huge.png: it has 20 × 20 pixels" in huge


HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


@pytest.fixture
def plugin(monkeypatch):
    """Return a function that sets what importing ``pillow_heif`` gives, for a Pillow without HEIF and AVIF."""
    extensions = {end: name for end, name in Image.registered_extensions().items() if name not in ("HEIF", "AVIF")}
    for name, table in {"EXTENSION": extensions, "OPEN": dict(Image.OPEN), "ID": list(Image.ID)}.items():
        monkeypatch.setattr(Image, name, table)
    photos._formats.cache_clear()
    yield lambda module: monkeypatch.setitem(sys.modules, "pillow_heif", module)
    photos._formats.cache_clear()


def test_images_that_are_passed_over_are_counted_with_the_way_to_get_them_read(tmp_path, plugin):
    plugin(None)
    for index in range(5):
        (tmp_path / f"{index}.HEIC").write_bytes(HEIC)
    with pytest.raises(QuantizationError, match=r"only 5 images \(.*0.HEIC.*pip install pillow-heif"):
        list(photos.read(tmp_path))
    for name in ("a.png", "converted.heic", "download"):
        Image.new("RGB", (4, 4)).save(tmp_path / name, "PNG")
    others = {"renamed.jpg": HEIC, "b.avif": HEIC.replace(b"heic", b"avif"), "c.DNG": b"", "LICENSE": b"MIT"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    with pytest.warns(QuantizationWarning) as caught:
        kept = photos.readable(list(photos.read(tmp_path)))
    assert {sample.content.name for sample in kept} == {"a.png", "converted.heic"}
    assert {str(warning.message).replace(f"{tmp_path}{os.sep}", "") for warning in caught} == {
        "skipping 5 images (0.HEIC, 1.HEIC, 2.HEIC, …): to read HEIC, run pip install pillow-heif",
        "skipping renamed.jpg: to read HEIC, run pip install pillow-heif",
        "skipping 1 image (b.avif): to read AVIF, run pip install -U pillow",
        "skipping 1 image (c.DNG): convert .dng to JPEG or PNG",
        "skipping 1 image (download): end the names in .png",
    }


def test_heic_is_read_if_its_plugin_is_installed(tmp_path, plugin):
    def register():
        Image.new("RGB", (2, 2), "red").save(red := io.BytesIO(), "PNG")
        Image.register_open("HEIF", lambda *_: Image.open(red), lambda start: b"heic" in start)
        Image.register_extension("HEIF", ".heic")

    plugin(types.SimpleNamespace(register_heif_opener=register))
    (tmp_path / "a.heic").write_bytes(HEIC)
    (sample,) = photos.read(tmp_path)
    assert photos.load(sample.content, "RGB").getpixel((0, 0)) == (255, 0, 0)
