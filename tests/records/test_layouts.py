"""Which of a folder's levels are splits, clients and classes."""

import itertools

import numpy as np
import pandas as pd
import pytest
import tensorflow_federated as tff
from PIL import Image

import tffrun
from tests.reading import put, read
from tffrun.apps.training import population
from tffrun.apps.training.settings import Settings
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
        ("Training", "train", ""), ("X_TEST", "test", "X"),
        ("val2017", "validation", "2017"),
        ("seg_train", "train", "seg"), ("testset", "test", ""), ("xTest", "test", "x"),
        ("held-out", "holdout", ""), ("latest", None, "latest"),
        ("invalid", None, "invalid"), ("trainee", None, "trainee"),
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
        (["train/a.csv", "test.csv", "train/b.csv"], ["a", "b"]),
        (["train.csv", "test/a.csv"], None),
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


@pytest.mark.parametrize(
    "names",
    [("KDDTrain+", "KDDTest+"), ("UCITrain", "UCITest"), ("datatraining", "datatest2")],
)
def test_a_twin_shows_a_splits_word_inside_a_name(tmp_path, names):
    found = read(tables(tmp_path, [f"{name}.csv" for name in names]))

    assert (found.train.lists["x"], found.test.lists["x"]) == ([0], [1])


@pytest.mark.parametrize(
    "names", [("a", "b", "global_test"), ("client_0", "serverTest"), ("train", "other")]
)
def test_a_splits_word_in_only_some_tables_names_is_asked_about(tmp_path, names):
    with pytest.raises(tffrun.Error, match="several ways"):
        read(tables(tmp_path, [f"{name}.csv" for name in names]))


def test_a_layout_that_promises_splits_needs_them(tmp_path):
    with pytest.raises(tffrun.Error, match="needs names such as train and test"):
        read(tables(tmp_path, ["a.csv", "b.csv"]), layout="split+client")


@pytest.mark.parametrize("between", ["/", "_"])
def test_a_client_in_no_split_is_not_dropped_unasked(tmp_path, between):
    paths = [
        f"{site}{between}{part}.csv" for site in "ab" for part in ("train", "test")
    ]
    tables(tmp_path, [*paths, f"c{between}all.csv"])

    with pytest.raises(tffrun.Error, match=r"c.all is in no split.*--layout=") as stop:
        read(tmp_path)

    layout = str(stop.value).partition("--layout=")[2].split()[0]
    assert list(read(tmp_path, layout=layout).train.owners) == ["a", "b"]


@pytest.mark.parametrize("apart", ["c.csv", "more"])
def test_eval_data_inside_the_folder_is_not_trained_on(tmp_path, apart):
    tables(tmp_path, ["a.csv", "b.csv", "c.csv" if "." in apart else "more/c.csv"])

    data = population.read(Settings(data=tmp_path, eval_data=tmp_path / apart))

    assert (data.train.count, data.test.count) == (2, 1)


def test_the_pieces_in_hives_folders_are_no_client(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2], "site": ["a", "b"]})
    frame.to_parquet(tmp_path, partition_cols=["site"])

    assert read(tmp_path).train.owners is None


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".npz"])
@pytest.mark.parametrize(
    "options", [{}, {"ignore_columns": ["dataset"]}, {"only_columns": {"x"}}]
)
@pytest.mark.parametrize("most_bytes", [None, 0])
def test_a_column_of_splits_holds_out_whether_or_not_it_is_ignored(
    tmp_path, suffix, options, most_bytes
):
    cells = ["", "train", "PublicTest", "Training", "other"]
    frame, path = (
        pd.DataFrame({"x": range(5), "dataset": cells}),
        tmp_path / f"a{suffix}",
    )
    if suffix == ".npz":
        np.savez(path, x=np.arange(5), dataset=np.array(cells))
    else:
        getattr(frame, f"to_{suffix[1:]}")(path, index=False)

    found = read(path, most_bytes=most_bytes, **options)

    assert (found.train.lists, found.test.lists) == ({"x": [1, 3]}, {"x": [2]})


def test_a_column_of_splits_holds_out_in_data_that_is_read_by_client():
    clients = tff.simulation.datasets.TestClientData(
        {"a": {"x": [1, 2], "fold": ["train"] * 2}, "b": {"x": [3], "fold": ["test"]}}
    )

    found = read(Settings(data=clients).data, most_bytes=0)

    assert (found.train.lists, found.test.lists) == ({"x": [1, 2]}, {"x": [3]})


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("{}_images/1.png", "{}_masks/1.png"),
        ("{}/1.jpg", "{}_masks/1_mask.gif"),
        ("{}/CXR_png/1.png", "{}/masks/1.png"),
        ("{}/JPEGImages/1.jpg", "{}/SegmentationClass/1.png"),
        ("{}/Original/1.png", "{}/Ground Truth/1.jpg"),
        ("{}/1.png", "{}/1_mask.png"),
        ("images{}/1.png", "labels{}/1.png"),
    ],
)
def test_a_mask_is_known_by_its_images_name(tmp_path, picture, mask):
    for split in ("Tr", "Ts") if picture.startswith("images") else ("train", "test"):
        image(tmp_path / picture.format(split), 100)
        image(tmp_path / mask.format(split), 255)

    found = read(tmp_path)

    for part in found.train, found.test:
        assert part.lists["image"] == [[[100] * 2] * 2]
        assert part.columns["label"].shape == (1, 2, 2)


def test_masks_in_folders_that_may_be_classes_have_two_readings(tmp_path):
    for name in CLASSES:
        image(tmp_path / name / "1.png", 100)
        image(tmp_path / name / "1_mask.png", 1)

    with pytest.raises(tffrun.Error, match=r"(?s)--layout=class .*--layout=client "):
        read(tmp_path)

    assert facts(read(tmp_path, layout="class").train) == [(None, c) for c in CLASSES]
    assert read(tmp_path, layout="client").train.lists["label"] == [[[1, 1]] * 2] * 2


def test_photographs_in_a_folder_named_mask_are_a_class(tmp_path):
    for name in ("mask", "bare"):
        noise = np.random.default_rng(0).integers(0, 256, (16, 16, 3), "u1")
        (tmp_path / name).mkdir()
        Image.fromarray(noise).save(tmp_path / name / "1.png")

    assert facts(read(tmp_path).train) == [(None, "bare"), (None, "mask")]


def test_a_mask_in_jpeg_has_two_classes_or_is_refused(tmp_path):
    mask = np.zeros((32, 32), "u1")
    mask[5:20, 7:22] = 255
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        Image.fromarray(mask).save(tmp_path / folder / "1.jpg")

    assert read(tmp_path).train.lists["label"] == [mask.tolist()]
    Image.fromarray(mask // 100).save(tmp_path / "masks/1.jpg")
    with pytest.raises(tffrun.Error, match="blurs its classes"):
        read(tmp_path)


@pytest.mark.parametrize(
    "splits",
    [("seg_train/seg_train", "seg_test/seg_test"), ("TRAIN", "TEST_SIMPLE", "TEST")],
)
def test_only_what_varies_among_the_training_records_is_a_client(tmp_path, splits):
    found = read(images(tmp_path, map("/".join, itertools.product(splits, CLASSES))))

    assert facts(found.train) == [(None, name) for name in CLASSES] and found.test


@pytest.mark.parametrize(
    ("splits", "labels"),
    [(("Train", "test"), CLASSES), (("Testing", "Training"), ("Testing", "Training"))],
)
def test_a_run_that_found_no_layout_keeps_its_classes(tmp_path, splits, labels):
    images(tmp_path, map("/".join, itertools.product(splits, CLASSES)))

    found = read(tmp_path, finds_layout=False).train

    assert {label for _, label in facts(found)} == {*labels}
