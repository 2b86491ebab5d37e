"""A user's own identities: a folder of images for each."""

from pathlib import Path

import numpy as np
from options import InputError
from PIL import Image, ImageOps
from tqdm import tqdm

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


def _read(path: Path, size: int) -> np.ndarray:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # Converting 16-bit gray would clip it to white.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.asarray(ImageOps.fit(upright.convert("RGB"), (size, size)))
    except OSError as error:
        raise InputError(f"{path} is not an image that Pillow can read: {error}") from None


def load_photos(root: Path, size: int) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images `[N, size, size, 3]` from `root/<identity>/<image>`, and their labels."""
    files = sorted(file for file in root.glob("[!.]*/[!.]*") if file.suffix.lower() in SUFFIXES)
    if not files:
        raise InputError(
            f"{root} has no images in subfolders. Make a folder for each identity, as in "
            f"{root / 'alice' / '1.jpg'}."
        )
    images = [_read(file, size) for file in tqdm(files, "Reading", unit=" images", leave=False)]
    _, labels = np.unique([file.parent.name for file in files], return_inverse=True)
    return np.stack(images), labels
