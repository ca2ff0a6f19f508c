"""`torchmx.transforms`. scripts/check-torch runs these, as it has torchvision."""

import numpy as np
import pytest
import torch

import torchmx
from tests import oracles
from tests.support import assert_same

v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")


def test_in_a_pipeline_only_the_image_gets_noise():
    steps = [v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)]
    sample = {
        "image": tv_tensors.Image(torch.randint(256, (3, 200, 200), dtype=torch.uint8)),
        "mask": tv_tensors.Mask(torch.randint(3, (200, 200), dtype=torch.uint8)),
        "boxes": tv_tensors.BoundingBoxes(
            [[1.0, 2, 30, 40]], format="XYXY", canvas_size=(200, 200)
        ),
        "labels": torch.tensor([3]),
    }
    clean = v2.Compose(steps)(sample)
    noisy = v2.Compose([*steps, torchmx.transforms.PoissonNoise(32, clamp=False)])(sample)
    assert all(noisy[name] is sample[name] for name in ("mask", "boxes", "labels"))
    assert type(noisy["image"]) is tv_tensors.Image
    counts, rates = ((x["image"] * 32).numpy().ravel() for x in (noisy, clean))
    assert oracles.mixed_poisson_pvalue(counts, rates) > oracles.FALSE_ALARM


def test_bytes_and_pil_images_get_the_noise_of_floats():
    image, noise = (
        torch.randint(256, (3, 9, 9), dtype=torch.uint8),
        torchmx.transforms.PoissonNoise(255 / 4),
    )
    results = []
    for given in (image / 255, image, v2.functional.to_pil_image(image)):
        torch.manual_seed(1)
        noisy, label = noise(given, torch.tensor(7))
        assert type(noisy) is type(given) and label == 7
        results.append(noisy)
    assert results[0].max() == 1
    assert_same(results[1], (results[0] * 255).round().byte())
    assert np.array_equal(results[2], results[1].permute(1, 2, 0))


def test_each_call_draws_a_peak_from_the_range():
    noise, image = torchmx.transforms.PoissonNoise((2, 6), clamp=False), torch.full((1, 9, 9), 0.2)
    peaks = torch.stack([1 / noise(image).unique()[1] for _ in range(200)])
    assert 2 <= peaks.min() < 2.4 and 5.6 < peaks.max() <= 6


@pytest.mark.parametrize(
    ("arguments", "image", "message"),
    [
        ([(6, 2)], None, r"or \(low, high\)"),
        ([0], None, "positive"),
        ([9, False], torch.ones(1, 2, 2, dtype=torch.uint8), "needs float images"),
        ([9], torch.ones(1, 2, 2, dtype=torch.int16), "floats or uint8"),
        ([9], np.ones((2, 2, 3), np.uint8), "no image"),
        ([9], -torch.ones(1, 2, 2), r"\[0, 0, 0\] is -9"),
    ],
)
def test_a_mistake_is_named(arguments, image, message):
    with pytest.raises((ValueError, TypeError), match=f"PoissonNoise: .*{message}"):
        torchmx.transforms.PoissonNoise(*arguments)(image)


def test_clamping_floats_that_were_not_scaled_is_refused():
    image, noise = torch.full((1, 2, 2), 128.0), torchmx.transforms.PoissonNoise(9)
    with pytest.raises(ValueError, match=r"PoissonNoise: .*reaches 128,.*scale=True"):
        noise(image)
    with pytest.raises(ValueError, match="is nan"):
        torch.vmap(noise, randomness="different")(image[None])
    assert torchmx.transforms.PoissonNoise(9, clamp=False)(image).min() > 100
    assert noise(image / 120).max() <= 1


def test_a_large_image_of_bytes_gets_the_noise_of_floats():
    image, results = torch.randint(256, (3, 500, 400), dtype=torch.uint8), []
    for given in (image, image.float() / 4):
        torch.manual_seed(1)
        is_bytes = given is image
        results.append(torchmx.transforms.PoissonNoise(255 / 4 if is_bytes else 1, is_bytes)(given))
    assert_same(results[0], (results[1] * 4).clamp(max=255).byte())
