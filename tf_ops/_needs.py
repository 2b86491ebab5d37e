"""pip cannot ask for either of `tensorflow` and `tensorflow-cpu`, so the import checks for one."""

import importlib.util

if importlib.util.find_spec("tensorflow") is None:
    raise ModuleNotFoundError(
        "manyclass needs TensorFlow 2.20 or newer. Install one of `tensorflow`, "
        "`tensorflow[and-cuda]` and `tensorflow-cpu` with pip.",
        name="tensorflow",
    )
