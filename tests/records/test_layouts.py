"""Which of a folder's levels are splits, clients and classes."""

import itertools

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tffrun
from tests.reading import put, read
from tffrun.records import split_names

SITES, CLASSES = ("north", "south", "west"), ("benign", "malignant")


def image(path, value=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((2, 2), value, "u1")).save(path)


def images(root, paths):
    for number, path in enumerate(paths):
        image(root / path / "1.png", number)
    return root


def facts(part):
    """Returns each record's client and class."""
    owners = itertools.repeat(None) if part.owners is None else part.owners
    return sorted(
        zip(owners, (x.decode() for x in part.columns["label"]), strict=False)
    )


@pytest.mark.parametrize(
    ("name", "split", "rest"),
    [
        ("Training", "train", ""), ("X_TEST", "test", "X"), ("val2017", "validation", "2017"),
        ("seg_train", "train", "seg"), ("testset", "test", ""), ("xTest", "test", "x"),
        ("held-out", "holdout", ""), ("latest", None, "latest"), ("invalid", None, "invalid"),
        ("trainee", None, "trainee"),
    ],
)  # fmt: skip
def test_the_usual_names_of_splits(name, split, rest):
    assert split_names.parse(name) == (split, rest)


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
@pytest.mark.parametrize("splits", [("train", "test"), ("TRAINING", "Validation")])
def test_sites_splits_and_classes_nest_in_any_order(tmp_path, order, splits):
    sites = ["hospital 1", "hospital 2"]
    paths = itertools.product(sites, splits, CLASSES)
    paths = ["/".join(path[at] for at in order) for path in paths]

    found = read(images(tmp_path, paths))

    assert (
        facts(found.train) == facts(found.test) == [*itertools.product(sites, CLASSES)]
    )
    held_out = found.test.columns["image"][:, 0, 0]
    assert all(splits[1] in paths[number] for number in held_out)


def test_a_few_names_that_each_folder_repeats_are_its_classes(tmp_path, caplog):
    paths = map("/".join, itertools.product(SITES, CLASSES))

    assert facts(read(images(tmp_path, paths)).train) == [
        *itertools.product(SITES, CLASSES)
    ]
    assert "--layout=client/class: the classes 'benign', 'malignant'" in caplog.text


def test_two_readings_are_both_shown_and_the_flag_or_the_classes_choose(tmp_path):
    images(tmp_path, map("/".join, itertools.product(CLASSES, SITES)))

    with pytest.raises(tffrun.Error, match="several ways") as stop:
        read(tmp_path)

    assert "--layout=class/client  the classes 'benign', 'malignant'" in str(stop.value)
    assert "--layout=client/class  the classes 'north', 'south'" in str(stop.value)
    for choice in {"layout": "class/client"}, {"classes": CLASSES}:
        assert facts(read(tmp_path, **choice).train) == [
            *itertools.product(SITES, CLASSES)
        ]
    assert read(tmp_path, layout="class/*").train.owners is None
    with pytest.raises(tffrun.Error, match="has 3 levels"):
        read(tmp_path, layout="class/*/client")


@pytest.mark.parametrize("names", [("car", "ship", "train"), ("invalid", "valid")])
def test_a_class_may_have_a_splits_name(tmp_path, names):
    found = read(images(tmp_path, names))

    assert facts(found.train) == [(None, name) for name in names] and not found.test


def test_a_level_with_one_name_says_nothing(tmp_path):
    found = read(images(tmp_path, ["set/cat/images", "set/dog/images"]))

    assert facts(found.train) == [(None, "cat"), (None, "dog")]


def tables(root, paths):
    for number, path in enumerate(paths):
        put(root / path, f"x,y\n{number},1\n")
    return root


@pytest.mark.parametrize(
    ("paths", "clients"),
    [
        (["train.csv", "test.csv"], None),
        (["Churn_Train.csv", "Churn_Test.csv", "sample_submission.csv"], None),
        (["training/data.csv", "testing/data.csv", "val/data.csv"], None),
        (["adult.data", "adult.test"], None),
        (["train-00000-of-00001.csv", "validation-00000-of-00001.csv"], None),
        (["a/train.csv", "a/test.csv", "b/train.csv"], ["a", "b"]),
        (["train/a.csv", "test/a.csv", "train/b.csv"], ["a", "b"]),
        (["a_train.csv", "a_test.csv", "b_train.csv"], ["a", "b"]),
    ],
)
def test_a_held_out_table_is_never_trained_on(tmp_path, paths, clients):
    found = read(tables(tmp_path, paths))

    assert found.test.lists["x"] == [1]
    assert found.train.lists["x"] == ([0, 2] if clients else [0])
    assert clients == (
        found.train.owners if clients is None else list(found.train.owners)
    )


@pytest.mark.parametrize("name", ["test.csv", "north_test.csv"])
def test_a_test_table_without_a_train_table_has_two_readings(tmp_path, name):
    tables(tmp_path, ["north.csv", name, "south.csv"])

    with pytest.raises(
        tffrun.Error, match=r"(?s)--layout=client .*--layout=split\+client"
    ):
        read(tmp_path)
    found = read(tmp_path, layout="split+client")

    assert (list(found.train.owners), found.test.lists["x"]) == (
        ["north", "south"],
        [1],
    )
    assert len(read(tmp_path, layout="client").train.owners) == 3


def test_a_sites_only_table_is_named_after_its_folder(tmp_path):
    found = read(tables(tmp_path, ["north/records.csv", "south/export.csv"]))

    assert list(found.train.owners) == ["north", "south"]


def test_folders_of_tables_can_be_classes(tmp_path):
    put(tmp_path / "ill/patient1.csv", "x\n1\n")
    put(tmp_path / "ill/patient2.csv", "x\n2\n")
    put(tmp_path / "well/patient3.csv", "x\n3\n")

    found = read(tmp_path, layout="class/client").train

    assert facts(found) == [
        ("patient1", "ill"),
        ("patient2", "ill"),
        ("patient3", "well"),
    ]


def test_hives_folders_are_columns(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2, 3, 4], "site": ["a/b", "a/b", "c", "c"]})
    frame = frame.assign(year=[2020, 2021] * 2, split=["train"] * 3 + ["test"])
    frame.to_parquet(tmp_path, partition_cols=["site", "year", "split"])

    found = read(tmp_path, client_column="site")

    assert found.train.lists == {"x": [1, 2, 3], "year": [2020, 2021, 2020]}
    assert list(found.train.owners) == ["a/b", "a/b", "c"]
    assert found.test.lists == {"x": [4], "year": [2021]}


def test_a_column_of_splits_is_no_feature_unless_it_is_named(tmp_path):
    path = put(tmp_path / "a.csv", "x,Usage\n1,Training\n2,Test\n3,Training\n")

    assert (read(path).train.lists, read(path).test.lists) == (
        {"x": [1, 3]},
        {"x": [2]},
    )
    assert read(path, text_columns=["usage"]).test is None


@pytest.mark.parametrize("above", ["", "train/"])
def test_masks_beside_images_are_their_labels(tmp_path, above):
    for number in range(3):
        image(tmp_path / f"{above}images/{number}.jpg", 100)
        image(tmp_path / f"{above}masks/{number}_mask.png", number)

    found = read(tmp_path).train

    assert found.lists["label"] == [[[n] * 2] * 2 for n in range(3)]
    assert found.columns["image"].shape == (3, 2, 2) and found.owners is None
    image(tmp_path / f"{above}images/alone.png")
    with pytest.raises(tffrun.Error, match=r"alone\.png has no mask"):
        read(tmp_path)
