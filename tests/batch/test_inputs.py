import io
import wave
import zipfile

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.inputs.files import read_inputs
from tests.support import described

ROW = [[1.5, -2, 3, 4]]


@pytest.fixture
def read(tmp_path):
    def read(name, data, shape=(1, 4), dtype="float32"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return (
            read_inputs([tmp_path / name], described(ie.TensorSpec("x", shape, dtype)))
            .arrays[0]
            .tolist()
        )

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.csv", "1.5,-2.0,3.0,4.\n"),  # As long as the tensor's own bytes.
        ("x.csv", '\ufeffMy data\r\n\r\na,b,c,d,,\r\n"1.5", -2, 3e0, +4,,\r\n,,,\r\n'),
        ("x.csv", "a;b;c;d\n1,5;\u22122;3;4"),
        ("x.csv", ",0,1,2,3\n7,1.5,-2,3,4"),
        ("x.csv", "Unnamed: 0,a,b,c,d\n7,1.5,-2,3,4"),
        ("x.tsv", "1.5\t-2\t3\t4"),
        ("x.txt", "# saved by NumPy\n1.5e+00  -2 3 4\n"),
        ("x.txt", "1.5\n-2\n3\n4\n"),
    ],
)
def test_text_is_read_as_numbers(read, name, text):
    assert read(name, text) == ROW


def test_rows_fill_the_inputs_shape(read):
    assert read("x.csv", "1,2\n3,4\n5,6", (-1, 2)) == [[1, 2], [3, 4], [5, 6]]
    assert read("x.csv", "1,2\n3,4", (1, 2, 2, 1)) == [[[[1], [2]], [[3], [4]]]]
    assert read("x.csv", "1\n2\n3", (-1, -1)) == [[1], [2], [3]]
    assert read("x.csv", f"{2**60 + 1},2.0", (1, -1), "int64") == [[2**60 + 1, 2]]
    assert read("x.csv", "1,0", (2,), "bool") == [True, False]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1,2,x,4", 'x.csv:1: column 3 is "x"'),
        ("1,,3,4", "column 2 is empty"),
        ("#DIV/0!,2,3,4\n1,2,3,4", "#DIV/0!"),
        ("1,2,3,4\n1,2,3", "x.csv:2 has 3 values"),
        ("1,5\n2,5", "2 row.s. of 2 value"),
        ("1,234;2;3;4", "ambiguous"),
        ("0,1,2,3\n1.5,2,3,4", "a header or a sample"),
        ("NA,NA,NA,NA\n1,2,3,4", 'x.csv:1: column 1 is "NA"'),
        ("a,b,c,d\n?,?,None,?\n1,2,3,4", 'x.csv:2: column 1 is "?"'),
        ("10%,20%,30%,40%\n1,2,3,4", 'column 1 is "10%"'),
        ("1,2,3,4\n,,,\n5,6,7,8", "x.csv:2 has only empty cells"),
        ("a,b,c,d,e,f,g,h\n1,2,3,4,5,6,7,8", "8 columns, too many"),
        ("a,b,c,d", "holds no numbers"),
        ("1,2,3,4".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_doubtful_text_is_refused_with_its_place(read, text, words):
    with pytest.raises(ie.InputError, match=words):
        read("x.csv", text, (-1, 4))


def test_fractions_are_not_cut_to_fit_integers(read):
    with pytest.raises(ie.InputError, match=r"needs int8.*got float64"):
        read("x.csv", "1.5,2,3,4", dtype="int8")


def sound():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(bytes(20))
    return file.getvalue()


@pytest.mark.parametrize(
    ("extension", "data", "kind"),
    [
        (".wav", sound(), "WAV audio"),
        (".json", b"[[1, 2, 3, 4.0]]", "JSON"),
        (".heic", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "a HEIC picture"),
        (".gz", b"\x1f\x8b\x08" + bytes(13), "a compressed archive"),
        (".h5", b"\x89HDF\r\n\x1a\n" + bytes(8), "an HDF5"),
    ],
)
def test_known_kinds_are_refused_by_name_whatever_their_size(read, extension, data, kind):
    has_magic = extension not in (".json", ".heic")
    for name in (f"x{extension}", "x", "x.dat") if has_magic else [f"x{extension}"]:
        with pytest.raises(ie.InputError, match=f"is {kind}"):
            read(name, data, [len(data)], "uint8")
    assert read("x.raw", data, [len(data)], "uint8") == list(data)


def test_strings_come_from_lines_cells_a_whole_file_or_an_array(read):
    assert read("x.txt", "a, b\r\né\n", [-1], "string") == ["a, b", "é"]
    assert read("x.csv", 'a,"b, c"\n', [1, 2], "string") == [["a", "b, c"]]
    assert read("x.csv", 'a\n""\n\nb\n', [-1], "string") == ["a", "", "b"]
    with pytest.raises(ie.InputError, match=r"x\.tsv:1"):
        read("x.tsv", '"Hi" he said\tb', [1, 2], "string")
    assert read("x.txt", "two\nlines\n", [1], "string") == ["two\nlines"]
    assert read("x.bin", b"\xff\0", [], "string") == b"\xff\0"
    np.save(file := io.BytesIO(), ["a", "bc"])
    assert read("x.npy", file.getvalue(), [2], "string") == ["a", "bc"]


@pytest.mark.parametrize(("descr", "shape"), [("<f4", (1 << 28,)), ("|V268435456", (1, 4))])
def test_an_archive_is_judged_by_its_header_before_it_is_unpacked(read, descr, shape):
    file, header = io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape}
    with zipfile.ZipFile(file, "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ie.InputError, match=r"needs float32\[1,4\], got"):
        read("x.npz", file.getvalue())


def test_text_under_another_name_is_never_taken_for_raw_values(read):
    with pytest.raises(ie.InputError, match="is text under another extension"):
        read("x.dat", "1.5,-2.0,3.0,4.\n")


def test_files_go_to_the_inputs_that_they_are_named_for(tmp_path):
    model = described(*(ie.TensorSpec(name, (1,), "float32") for name in ("right", "gain", "left")))
    for value, name in enumerate(["Left", "other", "right"]):
        np.save(tmp_path / f"{name}.npy", np.float32([value]))
    arrays = read_inputs(sorted(tmp_path.glob("*.npy")), model).arrays
    assert [array.item() for array in arrays] == [2, 1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "id,Width (cm),site\n7,1.5,a\n8,2,b\n",
        'site,width (cm),note\na,1.5,"Al" Y\nb,2,"x" \n',
        "My table\n\nsite;width (cm);;\r\na;1,5;;\r\n\r\nb;2;;\r\n",
    ],
)
def test_columns_go_to_the_inputs_of_their_names(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    specs = ie.TensorSpec("site", (-1, 1), "string"), ie.TensorSpec("width__cm_", (-1,), "float32")
    arrays = read_inputs([tmp_path / "t.csv"], described(*specs)).arrays
    assert [array.tolist() for array in arrays] == [[["a"], ["b"]], [1.5, 2]]


@pytest.mark.parametrize("form", ["{}", "{}:0", "serving_default_{}:0", "model/{}"])
@pytest.mark.parametrize(
    "files", [["left.npy", "right.npy"], ["a.npz", "b.npz"], ["a.csv", "b.csv"], ["both.csv"]]
)
def test_a_name_binds_wherever_a_file_has_it(tmp_path, form, files):
    model = described(*(ie.TensorSpec(form.format(n), (1,), "int32") for n in ("right", "left")))
    for stem, name, value in ("a", "left", 5), ("b", "right", 2):
        np.save(tmp_path / f"{name}.npy", np.int32([value]))
        np.savez(tmp_path / f"{stem}.npz", **{name: np.int32([value])})
        (tmp_path / f"{stem}.csv").write_text(f"{name}\r\n{value}\r\n")
    (tmp_path / "both.csv").write_text("left,right\n5,2\n")
    arrays = read_inputs([tmp_path / name for name in files], model).arrays
    assert [array.item() for array in arrays] == [2, 5]


@pytest.mark.parametrize("extension", ["csv", "txt"])
@pytest.mark.parametrize("above", ["", "# A log\n", "A log\n\n"])
def test_a_lone_column_binds_by_its_header_below_a_title(tmp_path, extension, above):
    model = described(*(ie.TensorSpec(name, (-1,), "float32") for name in ("right", "left")))
    files = [tmp_path / f"{stem}.{extension}" for stem in "ab"]
    for file, text in zip(files, ["left\n5\n", "right\n2\n"], strict=True):
        file.write_text(above + text)
    assert [array.item() for array in read_inputs(files, model).arrays] == [2, 5]


@pytest.mark.parametrize(
    ("rows", "words"),
    [('5,2,"big\n6,3,b\n', "Check its quotes"), ("5,2,a\n,,\n9,3,b\n", ":3 has only empty cells")],
)
def test_named_columns_lose_no_row(tmp_path, rows, words):
    model = described(*(ie.TensorSpec(name, (-1,), "float32") for name in ("right", "left")))
    (tmp_path / "t.csv").write_text(f"left,right,note\n{rows}")
    with pytest.raises(ie.InputError, match=words):
        read_inputs([tmp_path / "t.csv"], model)


@pytest.mark.parametrize("header", ["# {}", "{}\nmetres"])
def test_a_header_may_be_a_comment_or_have_units_below_it(tmp_path, header):
    model = described(*(ie.TensorSpec(name, (-1,), "float32") for name in ("right", "left")))
    for stem, name, value in ("a", "left", 5), ("b", "right", 2):
        (tmp_path / f"{stem}.csv").write_text(f"{header.format(name)}\n{value}\n")
    arrays = read_inputs([tmp_path / "a.csv", tmp_path / "b.csv"], model).arrays
    assert [array.item() for array in arrays] == [2, 5]


def test_a_header_is_no_string_where_each_input_has_its_own_file(tmp_path):
    model = described(*(ie.TensorSpec(name, (-1,), "string") for name in ("city", "land")))
    (tmp_path / "a.csv").write_text("land\nItaly\n")
    (tmp_path / "b.csv").write_text("id,city\n7,Rome\n")
    arrays = read_inputs([tmp_path / "a.csv", tmp_path / "b.csv"], model).arrays
    assert [array.tolist() for array in arrays] == [["Rome"], ["Italy"]]


def test_a_name_binds_however_its_accents_are_stored(tmp_path):
    model = described(*(ie.TensorSpec(name, (1,), "int32") for name in ("\xe2ge", "poids")))
    (tmp_path / "t.csv").write_text("poids,a\u0302ge\n70,30\n")
    assert [array.item() for array in read_inputs([tmp_path / "t.csv"], model).arrays] == [30, 70]
