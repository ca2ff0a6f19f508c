"""A photograph as a camera would see it at several light levels, saved as one picture.

Needs `pip install matplotlib scikit-image`. The photograph comes with scikit-image.
"""

import argparse
from pathlib import Path

import skimage.data
import torch
from matplotlib.figure import Figure

import torchmx

PEAKS = (1, 4, 16, 64, 1024)  # Photons in a white pixel, for each colour.
GAMMA = 2.2  # Photons are in proportion to linear light, not to a file's values.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("build/photon_noise.png"))
    arguments = parser.parse_args()

    # Height, width and colour in memory: a channels_last batch of one.
    photograph = torch.from_numpy(skimage.data.coffee()).unsqueeze(0).permute(0, 3, 1, 2)
    light = (photograph / 255) ** GAMMA
    panels = {}
    keys = torchmx.random.split(torchmx.random.key(arguments.seed), len(PEAKS))
    for peak, key in zip(PEAKS, keys, strict=True):
        noisy = torchmx.nn.PoissonNoise(peak)(light, key)
        panels[f"peak = {peak:,}"] = noisy
        variance, expected = (noisy - light).square().mean(), light.mean() / peak
        print(f"peak {peak:>5,}: the noise's variance is {variance:.3e}; in theory {expected:.3e}")
    panels["original"] = light

    figure = Figure(figsize=(12, 5.9), layout="constrained")
    for place, (title, image) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(2, 3, place, title=title)
        axes.imshow(image[0].permute(1, 2, 0).clamp(max=1) ** (1 / GAMMA))
        axes.set_axis_off()
    arguments.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.picture)
    print(f"Picture: {arguments.picture}")


if __name__ == "__main__":
    main()
