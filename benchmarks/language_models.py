"""Trains examples/language_model.py with each head for the same steps, and compares them.

Other options, such as --steps, go to the example.
"""

import argparse
import re

from benchmarks import gcide
from benchmarks.report import number, table

HEADS = {"linear": "`LinearSoftmax`", "sampled": "`SampledSoftmax`", "nce": "`NCE`"}
FIGURES = ["Held-out perplexity", "Milliseconds per step"]


def _figure(run: gcide.Run, name: str) -> str:
    return re.findall(rf"^{name}: (\S+)$", run.output, re.MULTILINE)[0]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.language_models", description=__doc__)
    args, for_example = gcide.parse(parser)
    text = gcide.prepare(args.dictionary, args.out)
    rows = []
    for head, name in HEADS.items():
        run = gcide.run_example("language_model", text, "--head", head, *for_example)
        rows.append([name, *(_figure(run, figure) for figure in FIGURES), number(run.peak_mb)])
    rows.append(["word frequencies alone", _figure(run, "Unigram perplexity"), "", ""])
    print(table(["Head", *FIGURES, "Peak MB"], rows))


if __name__ == "__main__":
    main()
