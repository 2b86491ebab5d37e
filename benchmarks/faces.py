"""Trains one backbone by insightface's recipe, in manyclass and in PyTorch with a dense optimizer.

The data are the CJK glyphs, whose fonts examples/identities.py names.
It takes PyTorch from the environment that `make bench` sets up.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import keras_layers
from benchmarks.launcher import ROOT, Launcher
from benchmarks.report import number, table

sys.path.insert(0, str(ROOT / "examples"))
import glyphs  # noqa: E402
import identities  # noqa: E402

FAR = 1e-4
RECIPE = {"batch": 128, "dim": 64, "sample_rate": 0.1, "rate": 0.1, "decay": 5e-4, "clip": 5}
SIDES: dict[str, tuple[str, dict[str, bool]]] = {
    "manyclass": ("faces", {}),
    "manyclass, centers without momentum": ("faces", {"at_once": True}),
    "PyTorch": ("faces_with_torch", {}),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.faces", description=__doc__)
    add = parser.add_argument
    add("--fonts", type=Path, nargs="+", default=[Path("/usr/share/fonts")])
    add("--epochs", type=int, default=1)
    add("--seeds", type=int, default=3)
    add("--target", type=float, default=0.76, help="the true accept rate to reach")
    add("--out", type=Path, default=ROOT / "out/benchmarks/faces")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    photos = glyphs.load_glyphs(glyphs.find_fonts(args.fonts), range(0x4E00, 0x9FA6), 32, args.out)
    (train, test), rows = identities.split(photos), []
    paths = {name: str(args.out.absolute() / f"{name}.npz") for name in ("data", "found")}
    np.savez(paths["data"], images=train.images, labels=train.labels, test=test.images)
    judge = keras_layers.Verification(test.images, test.labels, far=FAR).true_accept_rate
    with Launcher(
        args.out / "workers.log", peers_python=ROOT / ".venv-peers/bin/python"
    ) as launcher:
        for seed in range(args.seeds):
            for side, (module, options) in SIDES.items():
                run = launcher.run(
                    module, "train", seed=seed, epochs=args.epochs, **paths, **RECIPE, **options
                )
                if "error" in run:
                    sys.exit(f"{side} failed. See {args.out / 'workers.log'}.")
                rates = np.array(list(map(judge, np.load(paths["found"]).values())))
                reached = np.array(run["seconds"])[rates >= args.target]
                times = [
                    number(reached[0]) if len(reached) else "never",
                    number(run["seconds"][-1]),
                ]
                rows.append([side, str(seed), f"{rates[-1]:.2%}", *times])
                print(*rows[-1], rates.round(3), flush=True)
    header = [
        "Side",
        "Seed",
        f"TAR at FAR {FAR:g}",
        f"Seconds to {args.target:.0%}",
        "Seconds in all",
    ]
    print(table(header, sorted(rows)))


if __name__ == "__main__":
    main()
