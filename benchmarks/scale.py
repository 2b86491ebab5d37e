"""The `scale` workload: each phase's peak memory against the table and its optimizer slots."""

import json
import tempfile
from pathlib import Path

from benchmarks.launcher import Launcher
from benchmarks.report import number, table

DIM = 128
STEPS = 5


def measure_scale(
    launcher: Launcher, out: Path, classes: int, rate: float, row_wise: bool, save: bool
) -> tuple[str, bool]:
    """Returns the report, and whether every phase ran. The model reloads in a second process."""
    sizes = {"dim": DIM, "classes": classes}
    with tempfile.TemporaryDirectory(dir=out) as folder:
        path = str(Path(folder).absolute() / "model.keras") if save else None
        training = {"rate": rate, "steps": STEPS, "row_wise": row_wise, "path": path}
        runs = [launcher.run("at_scale", "train", **sizes, **training)]
        if save and "error" not in runs[0]:
            runs.append(launcher.run("at_scale", "reload", **sizes, path=path))
    (out / f"scale-{classes}{'-row-wise' * row_wise}.json").write_text(json.dumps(runs, indent=1))

    state_mb = 4 * classes * (DIM + (1 if row_wise else DIM)) / 1e6
    rows = [
        [
            name,
            number(phase["seconds"]),
            number(phase["peak_mb"]),
            f"{phase['peak_mb'] / state_mb:.2f}x",
            "" if name in ("save", "reload") else "under 1.25x",
            f"{phase['loss']:.5f}" if "loss" in phase else "",
        ]
        for run in runs
        for name, phase in run.get("phases", {}).items()
    ]
    optimizer = "row-wise Adagrad" if row_wise else "momentum SGD"
    parts = [
        f"## Scale: {classes:,} classes, D {DIM}, rate {rate:g}, {optimizer}",
        f"The table and its slots take {number(state_mb)} MB.",
        table(["Phase", "Seconds", "Peak MB", "Over table and slots", "Target", "Loss"], rows),
        *(f"Failed: {run['error']}." for run in runs if "error" in run),
    ]
    return "\n\n".join(parts) + "\n", "error" not in runs[-1]
