"""A user's own identities: a folder of images for each."""

import sys
from pathlib import Path

import numpy as np
from options import InputError
from PIL import Image, ImageOps
from tqdm import tqdm

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
BACKDROP = "gray"  # Black and white both show on it.


def _read(path: Path, size: int) -> np.ndarray:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # Converting 16-bit gray would clip it to white.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            square = ImageOps.fit(upright.convert("RGBA"), (size, size))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not an image that Pillow can read: {error}") from None
    backdrop = Image.new("RGBA", square.size, BACKDROP)
    return np.asarray(Image.alpha_composite(backdrop, square).convert("RGB"))


def load_photos(root: Path, size: int) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images `[N, size, size, 3]` from `root/<identity>/<image>`, and their labels."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder.")
    entries = set(root.glob("[!.]*/[!.]*"))
    files = sorted(entry for entry in entries if entry.suffix.lower() in SUFFIXES)
    if not files:
        raise InputError(
            f"{root} has no images in subfolders. Make a folder for each identity, as in "
            f"{root / 'name' / '1.jpg'}, with files that end in {', '.join(SUFFIXES)}."
        )
    if others := entries.difference(files):
        print(f"Skipped {len(others)} other files or folders, like {min(others)}", file=sys.stderr)
    images = [_read(file, size) for file in tqdm(files, "Reading", unit=" images", leave=False)]
    _, labels = np.unique([file.parent.name for file in files], return_inverse=True)
    return np.stack(images), labels
