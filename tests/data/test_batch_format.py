"""Where an example's rows are found, and that slices of a batch are what collating those rows would give."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from shardwise.data.batch import count_rows, resize_rows, slice_rows, to_device, why_unsplittable
from shardwise.data.batch_format import batch_formats
from shardwise.data.tree import leaves
from shardwise.errors import InputError

BOXES = (2, 0, 3, 1, 4, 1, 2, 3)


def noise(row, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(row))


def images(rows):
    return torch.stack([noise(row, 3, 4, 4) for row in rows])


def target(row):
    return {"boxes": noise(row, BOXES[row], 4), "size": torch.tensor([4, row])}


def table(rows):
    parts = [(torch.full((BOXES[row], 1), at), noise(row, BOXES[row], 4)) for at, row in enumerate(rows)]
    return torch.cat([torch.cat(each, 1) for each in parts])


def patches(rows):
    grid = torch.tensor([[1, 2, 1 + BOXES[row]] for row in rows])
    values = [noise(row, 2 + 2 * BOXES[row], 6) for row in rows]
    return {"pixel_values": torch.cat(values), "ids": torch.tensor(rows)[:, None], "grid": grid}


COLLATORS = {
    "tuples": lambda rows: (tuple(noise(x, 3, 2 + x, 4) for x in rows), tuple(map(target, rows))),
    "lists of images and labels": lambda rows: {"images": list(images(rows)), "labels": list(rows)},
    "dicts beside a tensor": lambda rows: {"pixels": images(rows), "labels": [target(x) for x in rows]},
    "a list of dicts": lambda rows: [target(x) | {"name": str(x)} for x in rows],
    "samples of one shape": lambda rows: [{"image": noise(x, 3, 4, 4), "label": x} for x in rows],
    "texts": lambda rows: [str(x) for x in rows],
    "a table with an index column": lambda rows: (images(rows), table(rows)),
    "an index beside its table": lambda rows: {
        "boxes": table(rows)[:, 1:],
        "index": table(rows)[:, 0],
        "images": images(rows),
        "files": tuple(map(str, rows)),
    },
    "packed patches": patches,
    "time first": lambda rows: (images(rows).transpose(0, 1), torch.tensor(rows)),
    "time first throughout": lambda rows: (images(rows).transpose(0, 1), images(rows).movedim(2, 0)),
    "a list of views": lambda rows: [[images(rows), -images(rows)], torch.tensor(rows)],
    "settings": lambda rows: {"x": images(rows), "scales": [0.5, 1.0, 2.0], "shared": torch.ones(1, 5)},
}


def assert_same(found, expected):
    assert type(found) is type(expected)
    for one, other in zip(leaves(found), leaves(expected), strict=True):
        assert torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other


@pytest.mark.parametrize("name", COLLATORS)
def test_slices_are_the_collated_rows_whatever_sizes_later_agree_by_chance(name):
    collate = COLLATORS[name]
    batch_format = batch_formats(collate([0, 1, 2, 3, 4]))[0]
    # As many rows as channels and settings; as views; as boxes; and one row with no box.
    for rows in ([4, 2, 0], [2, 7], [0, 1, 3], [1], list(range(8))):
        batch = collate(rows)
        assert (count_rows(batch, batch_format), why_unsplittable(batch, batch_format)) == (len(rows), None)
        for start in range(len(rows)):
            for stop in range(start + 1, len(rows) + 1):
                assert_same(slice_rows(batch, start, stop, batch_format), collate(rows[start:stop]))
        assert_same(resize_rows(batch, 9, batch_format), collate((rows * 9)[:9]))


def test_a_slice_holds_the_same_items():
    batch = COLLATORS["tuples"](range(4))
    part = slice_rows(batch, 1, 3)
    assert part[0][0] is batch[0][1]
    assert part[1][1] is batch[1][2]


def test_a_packed_sequence_moves_without_its_batch_sizes():
    packed = pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])
    moved = to_device({"x": packed}, torch.device("meta"))["x"]
    assert (moved.data.device.type, moved.batch_sizes.tolist()) == ("meta", [2, 1, 1])


def test_three_images_are_not_taken_for_their_channels():
    assert_same(slice_rows(COLLATORS["tuples"]([0, 1, 2]), 1, 2), COLLATORS["tuples"]([1]))


@pytest.mark.parametrize(
    ("batch", "why"),
    [
        ({"x": torch.ones(6, 3, 2), "y": torch.zeros(4)}, r"batch\['x'\] has 6, batch\['y'\] has 4"),
        ((torch.ones(8, 2), torch.arange(5)), r"batch\[0\] has 8, batch\[1\] has 5"),
        ((torch.ones(4, 2), torch.eye(4).to_sparse()), r"batch\[1\] is a sparse"),
        (object(), "holds no tensor or list"),
    ],
    ids=["unrelated lengths", "positions", "sparse", "an object"],
)
def test_a_batch_that_does_not_show_its_rows_is_one_row(batch, why):
    (batch_format,) = batch_formats(batch)
    for each in (batch, {"x": torch.ones(4, 4, 2), "y": torch.zeros(4)}):
        assert count_rows(each, batch_format) == 1
        assert slice_rows(each, 0, 1, batch_format) is each
        with pytest.raises(InputError, match=f"{why}.* To split it"):
            slice_rows(each, 0, 0, batch_format)


def test_a_later_batch_that_breaks_the_packing_is_named():
    batch_format, batch = batch_formats(patches([0, 1, 2]))[0], patches([0, 1, 2])
    assert "batch['grid'] does not divide" in why_unsplittable(
        batch | {"grid": 2 * batch["grid"]}, batch_format
    )
    batch_format = batch_formats((images([0, 1, 2]), table([0, 1, 2])))[0]
    assert "among the batch's 2 rows" in why_unsplittable((images([0, 1]), table([0, 1, 2])), batch_format)
