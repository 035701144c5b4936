import json
import random

import pytest

import inference_engine as ie
from inference_engine.models.labels import fit_labels, parse_labels, read_labels
from inference_engine.models.scores import class_count
from tests.support import shared, shared_names

FOUR = ("none", "cat", "crane, bird", "dog")
FROM_ONE = ("", *FOUR[1:])
ITEM = 'item {{\n  name: "/m/0{0}"\n  id: {0}\n  display_name: "{1}"\n  keypoints {{ id: 0 }}\n}}\n'


def numbered(form, names=FOUR):
    return "".join(form.format(i, name) for i, name in enumerate(names) if name)


def read(name, text, count=4):
    return fit_labels(parse_labels(text.encode(), name), count)


FORMS = [
    ("l.txt", "# Pets\n\nnone\ncat  # the usual\n#birds\ncrane, bird\ndog\n"),
    ("l.txt", "\nnone\ncat\n\ncrane, bird\ndog"),
    ("l.txt", "none\r\r\ncat\r\r\ncrane, bird\r\r\ndog\r\r\n"),
    ("l.txt", numbered('"{1}",\n')),
    ("l.txt", numbered("{}: {}\n")),
    ("l.txt", "id name\n" + numbered("{} {}\n")),
    ("l.txt", "dog 3\ncat 1\nnone 0\ncrane, bird 2"),
    ("l.txt", numbered("n0144076{} {}\n")),
    ("l.txt", numbered("{0} n0144076{0} {1}\n")),
    ("l.txt", "1. none\n2. cat\n3. crane, bird\n4. dog"),
    ("l.txt", 'none,cat,"crane, bird",dog'),
    ("l.txt", repr(dict(enumerate(FOUR))).replace(", 2", ",\n 2")),
    ("l.txt", "name\tid\n" + numbered("{1}\t{0}\n")),
    ("l.csv", "My classes\n\nIndex;MID;Display Name;;\n" + numbered("{0};/m/0{0};{1};;\n")),
    ("l.csv", ",label\n" + numbered('{},"{}"\n')),
    ("l.csv", 'label,name\n3,dog\n0,none\n1,cat\n2,"crane, bird"'),
    ("l.csv", "name\n" + "\n".join(FOUR)),
    ("l.csv", "Nr;Bezeichnung\n" + numbered("{};{}\n")),
    ("l.csv", numbered('/m/0{},"{}"\n')),
    ("labels", json.dumps(FOUR)),
    ("l.json", json.dumps({"3": "dog", "0": "none", "1": "cat", "2": "crane, bird"})),
    ("l.json", json.dumps({"model_type": "vit", "id2label": dict(enumerate(FOUR))})),
    ("l.json", json.dumps({name: i for i, name in reversed([*enumerate(FOUR)])})),
    ("l.json", json.dumps({i: [f"n0{i}", name] for i, name in enumerate(FOUR)})),
    ("l.json", json.dumps({"categories": [{"id": i, "name": FOUR[i]} for i in (3, 1, 2, 0)]})),
    ("l.yaml", "test:\nnames:\n" + numbered("  {}: {}\n")),
    ("l.txt", "nc: 4\nnames: [none, cat, 'crane, bird', dog]"),
    ("l.yml", numbered("- {1}\n")),
    ("l.csv", 'category_id,name\n3,dog\n0,none\n1,cat\n2,"crane, bird"'),
    ("l.csv", ',target,name,pictures\n0,3,dog,70\n1,0,none,9\n2,1,cat,8\n3,2,"crane, bird",5'),
    ("l.json", json.dumps([{"trainId": i, "name": FOUR[i]} for i in (3, 1, 2, 0)])),
    ("l.txt", numbered("{} {};;\n")),
    ("l.txt", numbered("{} - {}\n")),
    ("l.py", f"# Pets\nCLASSES = {FOUR}\n"),
    ("l.txt", "['none',\n 'cat',\n 'crane, '\n 'bird',\n 'dog']"),
]


@pytest.mark.parametrize(("name", "text"), FORMS)
def test_every_form_gives_the_same_labels(name, text):
    assert read(name, text) == FOUR


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", numbered("{} {}\n", FROM_ONE)),
        ("l.pbtxt", numbered(ITEM, FROM_ONE)),
        ("l.txt", "# A map\n" + numbered(ITEM, FROM_ONE)),
        ("l.json", json.dumps(dict(enumerate(FOUR[1:], 1)))),
    ],
)
def test_labels_from_one_leave_class_zero_unnamed_if_the_model_has_it(name, text):
    assert read(name, text, 4) == read(name, text, None) == FROM_ONE
    assert read(name, text, 3) == FOUR[1:]


@pytest.mark.parametrize(
    "labels",
    [
        ("cat", "", "dog"),
        ("!", "#", "$"),
        ("1 finger", "2 fingers", "3 fingers"),
        ("1 euro", "5 cents", "20 francs"),
        ("0 degrees", "180 degrees", "90 degrees"),
        ("class 0", "class 1", "class 2"),
        ("[PAD]", "[UNK]", "the"),
        ("name", "date", "total"),
        ("n01440764", "n01443537", "n01484850"),
    ],
)
def test_labels_that_only_look_like_markup_stay(labels):
    assert read("l.txt", "\n".join(labels), 3) == labels


@pytest.mark.parametrize(
    ("text", "count", "fitted"),
    [
        ("2 cat\n4 dog", 5, ("", "", "cat", "", "dog")),
        ("2 cat\n4 dog", 4, ("", "cat", "", "dog")),
        ("20 km/h\n30 km/h zone", 2, ("20 km/h", "30 km/h zone")),
        ("cat\n\ndog", 2, ("cat", "dog")),
        ("cat\n\ndog", 3, ("cat", "", "dog")),
        ("0 cat\n2 dog", None, ("cat", "", "dog")),
    ],
)
def test_the_count_settles_blank_lines_and_where_ids_start(text, count, fitted):
    assert read("l.txt", text, count) == fitted


@pytest.mark.parametrize(
    ("text", "count", "words"),
    [
        ("cat\ndog", 3, '2 labels for 3 scores. If the model has a "background"'),
        ("0 cat\n1 dog", 3, "2 labels for 3 scores"),
        ("1 cat\n2 dog", 5, "for 5 scores"),
        ("label\ncat\ndog", 2, "start with a title"),
        ("cat\n# and now\ndog", 3, "2 labels for 3 scores"),
        ("cat\n\ndog\nbird", None, "has blank lines"),
        ("2 cat\n4 dog", None, "whether those are class numbers"),
        ("\n".join(sorted(f"{n} sort{n}" for n in range(1, 11))), 10, "sorted as text"),
    ],
)
def test_what_the_count_does_not_settle_is_an_error(text, count, words):
    with pytest.raises(ie.ModelError, match=words):
        read("l.txt", text, count)


@pytest.mark.parametrize("data", ["고양이\n개".encode("cp949"), "고양이\n".encode() + b"\xff"])
def test_labels_that_are_not_utf_8_are_refused(data):
    with pytest.raises(ie.ModelError, match="not UTF-8"):
        parse_labels(data, "l.txt")
    assert parse_labels("고양이\n개".encode("utf-16"), "l.txt") == ("고양이", "개")


def test_no_damage_raises_anything_but_our_error():
    chance, refused = random.Random(0), 0
    for name, text in FORMS * 40:
        at, cut = chance.randrange(len(text)), chance.choice([0, 1, 5, 999])
        try:
            read(name, text[:at] + chance.choice("\"',;:{}[]#-\n 1\u00b2") + text[at + cut :])
        except ie.ModelError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.json", '{"class_to_idx": {"1": 0, "2": 2, "0": 1}}'),
        ("l.json", '{"id2label": {"0": "1", "1": "0", "2": "2"}}'),
        ("l.csv", "label,pictures\n1,70\n0,9\n2,8"),
        ("l.csv", "name,note\n1,one\n0,zero\n2,two"),
    ],
)
def test_numbers_may_be_names(name, text):
    assert read(name, text, 3) == ("1", "0", "2")


@pytest.mark.parametrize("name", ["l.json", "l.yaml"])
def test_the_heading_says_which_numbers_are_the_ids(name):
    assert read(name, '{"label2id": {"1": 0, "2": 1, "0": 2}}', 3) == ("1", "2", "0")
    assert read(name, '{"id2label": {"1": 0, "2": 1, "0": 2}}', 3) == ("2", "0", "1")


def test_yaml_words_stay_words():
    assert read("l.yaml", "names: [no, on, 010, null]") == ("no", "on", "010", "null")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("l.txt", "", "holds no labels"),
        ("l.txt", "# nothing yet\n", "holds no labels"),
        ("l.txt", "0 a\n1 b\n1 c\n2 d", 'names class 1 twice: "b" and "c"'),
        ("l.json", '["a", "b"', "not valid JSON"),
        ("l.json", '{"0": "a", "0": "b"}', 'the key "0" twice'),
        ("l.json", '{"hidden_size": 768, "kind": "vit"}', 'only the keys "hidden_size" and "kind"'),
        ("l.json", '{"999999999": "a"}', "far beyond"),
        ("l.json", "[" * 100_000, "not valid JSON"),
        ("l.yaml", "names:\n  0: a\n  0: b", "a key twice"),
        ("l.csv", "index,name\n", "holds no labels"),
        ("l.csv", "index,name\n0,crane, bird\n", "in double quotes"),
        ("l.csv", "index,name\n0,a\n,b\n2,c", "no whole number"),
        ("l.csv", "0,/m/0,a\n1,/m/1,b", "which column"),
        ("l.csv", "trainId,catId,name\n0,7,a\n1,3,b", 'by "trainId" and "catId"'),
        ("l.csv", "name,alert\nfire,1\nnormal,0", 'under "alert" that may be ids'),
        ("l.csv", "Label,Description\n1,b\n0,a", 'words under "Description"'),
        ("l.json", '{"1": 0, "10": 1, "2": 2}', "either could be the ids"),
        ("l.txt", "['a',\n'b'\n'c']", "lacks a comma after 'b'"),
        ("l.txt", "['a'\n 'b']", "lacks a comma after 'a'"),
        ("l.txt", "{0: 'a', 1: 'b', 1: 'c'}", 'the key "1" twice'),
        ("l.txt", "<!DOCTYPE html>\n<p>Not found", "a web page"),
        ("l.txt", "version https://git-lfs.github.com/spec/v1\nsize 9", "a Git LFS pointer"),
        ("l.pbtxt", 'item { name: "a" }', "needs an id"),
        ("l.pbtxt", "item { id: one }", "not a valid label map"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_file_is_refused_with_its_cause(name, text, words):
    with pytest.raises(ie.ModelError, match=words):
        read(name, text)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "l.txt", "wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(ie.ModelError, match="over 8 MiB"):
        read_labels(str(tmp_path / "l.txt"))


@pytest.mark.parametrize(
    ("shape", "count"),
    [((1, 5), 5), ((-1, 5), 5), ((5,), 5), ((1, 1, 1, 5), 5), ((1, 5, 1, 1), 5), ((1, 1), None),
     ((1, 9, 9, 5), None), ((1, 84, 2100), None), ((1, -1), None)],
)  # fmt: skip
def test_only_a_row_of_scores_counts_classes(shape, count):
    assert (
        class_count(
            [ie.TensorSpec("x", shape[:1], "float32")], [ie.TensorSpec("y", shape, "float32")]
        )
        == count
    )


@pytest.mark.parametrize("name", shared_names("cases/field/label-forms/[!c]*"))
def test_published_forms(name):
    assert read_labels(str(shared(name))) == (FROM_ONE if "from-one" in name else FOUR)
