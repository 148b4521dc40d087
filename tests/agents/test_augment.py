import kornia
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch.testing import assert_close

from distreplay.agents.augment.ops import Crop, Noise, Scale, Shift, Translate
from distreplay.agents.augment.pipeline import Augment
from distreplay.agents.augment.spec import AugmentSettings
from tests.support.agents import image, vector


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pictures(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Shift(4), {"size": (20, 28), "padding": 4, "padding_mode": "replicate"}),
        (Shift(3, "zeros"), {"size": (20, 28), "padding": 3}),
        (Crop((12, 25)), {"size": (12, 25)}),
    ],
)
def test_shift_and_crop_agree_with_kornia(ours, theirs):
    x, reference = pictures(32, 6, 20, 28), kornia.augmentation.RandomCrop(**theirs)
    expected = reference(x.float())
    corners = reference._params["src"][:, 0].flip(1).long()
    assert torch.equal(ours(x, corners), expected.round().byte())


@pytest.mark.parametrize("fill", ["replicate", "zeros"])
@pytest.mark.parametrize("layout", ["first", "last", "strided"])
def test_large_images_shift_the_same_in_any_memory_layout(fill, layout):
    x = {
        "first": pictures(81, 2, 3, 40, 50),
        "last": pictures(81, 2, 40, 50, 3).movedim(-1, -3),
        "strided": pictures(2, 81, 3, 40, 100)[..., ::2].transpose(0, 1),
    }[layout]
    offsets = torch.cartesian_prod(torch.arange(9), torch.arange(9))
    padded = F.pad(x.flatten(1, 2).float(), (4,) * 4, "replicate" if fill == "replicate" else "constant")
    expected = torch.stack([row[:, y : y + 40, z : z + 50] for row, (y, z) in zip(padded, offsets, strict=True)])
    assert torch.equal(Shift(4, fill)(x, offsets).flatten(1, 2), expected.byte())


def test_translate_agrees_with_kornia_and_its_offsets_can_be_reused():
    op, x, other = Translate((26, 31)), pictures(16, 3, 20, 28), pictures(16, 1, 20, 28)
    offsets = op.draw(x)
    for images in (x, other):
        expected = kornia.geometry.translate(F.pad(images.float(), (0, 3, 0, 6)), offsets.flip(1).float())
        assert torch.equal(op(images, offsets), expected.round().byte())


def test_a_stack_shares_one_offset_and_rows_do_not():
    stack = torch.zeros(64, 3, 24, 24, 3, dtype=torch.uint8)
    stack[:, :, 12, 12] = 255
    augment = Augment([AugmentSettings(name="shift")], image(3, 24, 24, 3))
    clean, first, second = augment.views(stack, 2, clean=True)
    places = first[..., 0].flatten(2).argmax(2)
    assert (places == places[:, :1]).all() and 36 <= len(places[:, 0].unique()) <= 52
    assert torch.equal(clean, stack) and not torch.equal(first, second)


def test_a_kornia_augmentation_is_found_by_name():
    x = pictures(4, 12, 18, 3)
    flip = Augment([AugmentSettings(name="RandomHorizontalFlip", args={"p": 1.0})], image(12, 18, 3))
    flipped = flip(x)
    assert_close(flipped.float() * (255 if flipped.is_floating_point() else 1), x.flip(2).float())


def test_state_augmentations():
    ones = torch.ones(4000, 3)
    by_row, by_dimension = Scale()(ones), Scale(per="dimension")(ones)
    assert (by_row == by_row[:, :1]).all() and (by_dimension[:, 0] != by_dimension[:, 1]).all()
    assert (by_row.min(), by_row.mean(), by_row.max()) == pytest.approx((0.5, 1, 1.5), abs=0.02)
    noise = Noise(0.2, share=0.25)(ones) - 1
    assert (noise.any(1).float().mean(), noise[noise.any(1)].std()) == pytest.approx((0.25, 0.2), abs=0.02)


@pytest.mark.parametrize(
    ("name", "shared", "same"), [("noise", None, True), ("scale", True, True), ("scale", False, False)]
)
def test_obs_and_next_obs_share_a_draw_where_asked(name, shared, same):
    augment = Augment([AugmentSettings(name=name, shared=shared)], spaces.Dict(state=vector(3)))
    obs, next_obs = augment.together([{"state": torch.ones(8, 3)}] * 2)
    assert torch.equal(obs["state"], next_obs["state"]) == same


def test_a_crop_larger_than_the_image_names_both_sizes():
    with pytest.raises(ValueError, match=r"40×40.*32×36"):
        Augment([AugmentSettings(name="crop", args={"size": 40})], image(32, 36, 3))
