"""Records what later releases must keep: saved models with their outputs, and signatures.

Run it after adding a model here, or a public name or argument. It never rewrites a saved model,
since the old file is the point.
"""

import inspect
import json
import zipfile
from pathlib import Path

import keras
import numpy as np
from keras import layers, optimizers

import keras_layers
import tf_ops
from keras_layers import (
    NCE,
    CosineDense,
    CrossEntropy,
    EmbeddingModel,
    HeadLoss,
    KthValue,
    LazyAdagrad,
    LazyAdam,
    LazySGD,
    LinearSoftmax,
    MarginCrossEntropy,
    PartialFC,
    SampledSoftmax,
)

HERE = Path(__file__).parent
SAVED, SIGNATURES = HERE / "saved", HERE / "signatures.txt"
CLASSES = 12
X, Y = np.array([[1, 2], [3, 3], [11, 0], [5, 7]]), np.array([4, -100, 9, 0])


def embedding_model(make_head, optimizer, **options):
    embedding = layers.Embedding(CLASSES, 3, "he_normal")
    inputs = keras.Input([2], dtype="int64")
    backbone = keras.Sequential([inputs, embedding, layers.GlobalAveragePooling1D()])
    model = EmbeddingModel(backbone, make_head(embedding))
    model.compile(optimizer, jit_compile=False, **options)
    return model


def functional():
    ids, labels = keras.Input([2], dtype="int64"), keras.Input([], dtype="int64")
    x = KthValue(2, axis=1)(layers.Embedding(CLASSES, 3, "he_normal")(ids))
    outputs = [x, CosineDense(CLASSES)(x), SampledSoftmax(CLASSES, 3)([x, labels])]
    losses = [CrossEntropy(from_logits=True, hardest=0.5), MarginCrossEntropy(scale=4), HeadLoss()]
    model = keras.Model([ids, labels], outputs)
    model.compile(LazySGD(0.1, 0.9), losses, jit_compile=False)
    return model


MODELS = {
    "partial_fc": lambda: embedding_model(
        lambda _: PartialFC(
            CLASSES, 0.5, margin="adaface", scale=4, sub_centers=2, table_initializer="he_normal"
        ),
        LazySGD(0.1, 0.9, coupled_weight_decay=0.01),
    ),
    "nce": lambda: embedding_model(
        lambda _: NCE(CLASSES, 3, noise=np.arange(1.0, CLASSES + 1)),
        optimizers.SGD(0.1, 0.9),
        head_optimizer=LazyAdagrad(0.1, row_wise=True),
    ),
    "sampled_softmax": lambda: embedding_model(
        lambda embedding: SampledSoftmax(CLASSES, 4, tie_to=embedding),
        optimizers.AdamW(0.05, epsilon=1e-3),
        metrics=["perplexity", "recall@3"],
        evaluation="sampled",
    ),
    "linear_softmax": lambda: embedding_model(
        lambda _: LinearSoftmax(CLASSES, label_smoothing=0.1), LazyAdam(0.05, epsilon=1e-3)
    ),
    "functional": functional,
}


def data_for(model):
    return (X, Y) if isinstance(model, EmbeddingModel) else ([X, Y], [Y % 3, Y, Y])


def behaviour(model):
    """A model's outputs; then its logs and weights after one more step, which needs all state."""
    x, y = data_for(model)
    outputs = model.scorer()(x) if isinstance(model, EmbeddingModel) else model(x)
    model.run_eagerly = True
    found = {
        "outputs": keras.tree.flatten(outputs),
        "evaluation": model.test_on_batch(x, y, return_dict=True),
        "training": model.train_on_batch(x, y, return_dict=True),
        "weights": model.trainable_weights,
    }
    return keras.tree.map_structure(lambda v: np.asarray(v, float).round(7).tolist(), found)


def signatures():
    """A line for each public function, class, method and property that the packages define."""
    for package in (tf_ops, keras_layers):
        for name in sorted(package.__all__):
            public = getattr(package, name)
            yield f"{package.__name__}.{name}{parameters(public)}"
            if inspect.isclass(public):
                yield from (f"{package.__name__}.{name}.{member}" for member in members(public))


def members(public):
    ours = own_bases(public)
    stock = {name for c in public.__mro__ if c not in ours for name in vars(c)} - {"compile"}
    if issubclass(public, optimizers.Optimizer):
        return  # Their interface is Keras'.
    for name in sorted({name for c in ours for name in vars(c) if name[0] != "_"} - stock):
        member = getattr(public, name)
        if isinstance(member, property) or callable(member):
            yield name + (parameters(member) if callable(member) else "")


def parameters(public):
    """For a class, with the keywords that it passes on to bases of ours."""
    functions = [public]
    if inspect.isclass(public):
        functions = [c.__init__ for c in own_bases(public) if "__init__" in vars(c)]
        if not functions:
            return "(as in Keras)"
    found = {}
    for function in functions:
        for p in inspect.signature(function).parameters.values():
            if p.name != "self" and (function is functions[0] or p.kind == p.KEYWORD_ONLY):
                found.setdefault(p.name, p.replace(annotation=p.empty))
    return str(inspect.Signature(sorted(found.values(), key=lambda p: p.kind)))


def own_bases(public):
    return [c for c in public.__mro__ if c.__module__.startswith(("tf_ops.", "keras_layers."))]


def main():
    SIGNATURES.write_text("".join(f"{line}\n" for line in signatures()))
    SAVED.mkdir(exist_ok=True)
    for name, make in MODELS.items():
        path = SAVED / f"{name}.keras"
        if not path.exists():
            keras.utils.set_random_seed(0)
            model = make()
            for _ in range(3):
                model.train_on_batch(*data_for(model))
            model.save(path)
            compress(path)
            path.with_suffix(".json").write_text(json.dumps(behaviour(model)) + "\n")


def compress(path):
    """Keras stores its members as they are, and HDF5 is mostly padding at this size."""
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


if __name__ == "__main__":
    main()
