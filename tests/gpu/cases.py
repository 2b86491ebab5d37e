"""A covering sample of models. Every test file that loops over `CASES` tests each entry."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

from keras_layers import (
    NCE,
    ContrastiveSoftmax,
    CosineDense,
    CrossEntropy,
    Embedding,
    EmbeddingModel,
    HeadLoss,
    KthValue,
    LazyAdagrad,
    LazyAdam,
    LazySGD,
    LinearSigmoid,
    LinearSoftmax,
    Margin,
    MarginCrossEntropy,
    PartialFC,
    PartialFCSampler,
    SampledSoftmax,
)

CLASSES, WIDTH, BATCH, LENGTH = 1009, 16, 12, 3  # No other size in a step equals CLASSES.
LABELS = 1000  # All labels are below this.
COUNTS = np.arange(1.0, CLASSES + 1)
F16, BF16 = "mixed_float16", "mixed_bfloat16"


@dataclasses.dataclass(frozen=True)
class Case:
    """`make(optimizer, jit_compile)` gives a compiled model. Shapes leave out the batch."""

    make: Callable
    optimizer: Callable
    policy: str = "float32"
    replicas: int = 1
    labels: str = "int64"
    label_shape: tuple = ()
    weighted: bool = False
    targets: tuple = ()  # The keys of the targets' dict, other than "labels".
    dense: bool = False  # Whether a head's loss or its optimizer has to visit every row.
    # The number of branches that Keras' own optimizers take for loss scaling. Each makes the host
    # wait.
    branches: int = 0
    fetches: int = 0  # The number of lookups on shards. In each, the host waits once for each GPU.


def backbone(sequence, outputs):
    """Returns a model from ids to embeddings, and its `Embedding` layer. A sequence is masked."""
    ids = keras.Input([LENGTH], dtype="int32")
    embedding = layers.Embedding(CLASSES, WIDTH, mask_zero=sequence)
    # On a sequence, Keras' own `Dense` makes the host wait for the shape of its product.
    if sequence:
        return keras.Model(ids, layers.Activation("tanh")(embedding(ids))), embedding
    states = layers.Flatten()(embedding(ids))
    outputs = [layers.Dense(WIDTH)(states) for _ in range(outputs)]
    return keras.Model(ids, outputs if outputs[1:] else outputs[0]), embedding


def head(kind, *args, tied=False, sequence=False, inputs=1, compile=dict, **options):
    """A case with an `EmbeddingModel`. `compile()` returns further arguments for its `compile`."""

    def make(optimizer, jit_compile):
        body, embedding = backbone(sequence, inputs)
        own = kind(CLASSES, *args, tie_to=embedding if tied else None, **options)
        model = EmbeddingModel(body, own)
        settings = {"metrics": ["accuracy", "perplexity", "recall@2"], **compile()}
        model.compile(optimizer, jit_compile=jit_compile, **settings)
        return model

    return make


def plain(loss, *last):
    """A case with a stock model of float inputs, which ends in the layers that `last` create."""

    def make(optimizer, jit_compile):
        model = keras.Sequential([keras.Input([WIDTH]), *(layer() for layer in last)])
        model.compile(optimizer, loss(), jit_compile=jit_compile)
        return model

    return make


def with_labels(output, loss):
    """A case with a stock model whose output is `output(embeddings, labels)`."""

    def make(optimizer, jit_compile):
        x, labels = keras.Input([WIDTH]), keras.Input([], dtype="int64")
        model = keras.Model([x, labels], output(layers.Dense(WIDTH)(x), labels))
        model.compile(optimizer, loss(), jit_compile=jit_compile)
        return model

    return make


class UsesTheSample(layers.Layer):
    """A loss for each row that depends on both results of a sampler, and adds no wait itself."""

    def __init__(self, *args, **options):
        super().__init__()
        self.sampler = PartialFCSampler(CLASSES, *args, **options)

    def call(self, x, labels):
        used = sum(tf.reduce_sum(tf.cast(ids, x.dtype)) for ids in self.sampler(labels))
        return x[:, 0] * used

    def compute_output_shape(self, x_shape):
        return x_shape[:-1]


def sampler(*args, **options):
    return with_labels(lambda x, labels: UsesTheSample(*args, **options)(x, labels), HeadLoss)


def composed(loss, **options):
    """Partial FC from its parts."""

    def losses(x, labels):
        remapped, sampled = PartialFCSampler(CLASSES, 4 * BATCH)(labels)
        return loss(reduction=None, **options)(remapped, CosineDense(CLASSES)(x, classes=sampled))

    return with_labels(losses, HeadLoss)


class Focal(PartialFC):
    def call(self, inputs, training=None, mask=None):
        losses = super().call(inputs, training, mask)
        return (1 - tf.exp(-losses)) ** 2 * losses


def head_loss(kind, *args, **options):
    return with_labels(lambda x, labels: kind(CLASSES, *args, **options)([x, labels]), HeadLoss)


def towers(**options):
    """Two towers, with ids that repeat, probabilities and a negative for each row."""

    def losses(x, ids):
        queries, candidates = (layers.Dense(WIDTH)(x) for _ in range(2))
        negatives, chances = (
            layers.Reshape([1, WIDTH])(x),
            layers.Dense(1, "sigmoid", trainable=False)(x),
        )
        layer = ContrastiveSoftmax(4.0, **options)
        return layer([queries, candidates], ids // 100, chances, negatives)

    return with_labels(losses, HeadLoss)


def lookups(**options):
    """A stock model of ids, through our `Embedding`."""

    def make(optimizer, jit_compile):
        ids = keras.Input([LENGTH], dtype="int32")
        rows = layers.Flatten()(Embedding(CLASSES, WIDTH, **options)(ids))
        model = keras.Model(ids, layers.Dense(LABELS)(rows))
        model.compile(optimizer, CrossEntropy(from_logits=True), jit_compile=jit_compile)
        return model

    return make


class NormMargin(Margin):
    def call(self, cosines, labels, norms, training=False):
        return super().call(cosines, labels, norms) - 0.01 * norms


def cross_entropy(*last, **options):
    return plain(functools.partial(CrossEntropy, **options), *last)


def margin(**options):
    return plain(functools.partial(MarginCrossEntropy, **options), lambda: CosineDense(CLASSES))


def logits():
    return layers.Dense(CLASSES)


def softmax():
    return layers.Dense(CLASSES, "softmax")


def sigmoid():
    return layers.Dense(CLASSES, "sigmoid")


def pooled():
    return keras.Sequential([layers.Reshape([4, -1]), KthValue(2, axis=1)])


def sgd():
    return optimizers.SGD(0.1)


def momentum():
    return optimizers.SGD(0.1, 0.9, weight_decay=0.1)


def nesterov():
    return LazySGD(0.1, 0.9, True, coupled_weight_decay=0.1, clipnorm=1.0)


def adam():
    return optimizers.Adam(optimizers.schedules.CosineDecay(0.1, 9))


def adamw():
    return optimizers.AdamW(global_clipnorm=1.0)


def amsgrad():
    return LazyAdam(amsgrad=True, clipnorm=1.0)


def adagrad():
    return optimizers.Adagrad(clipvalue=0.1)


def row_wise():
    return LazyAdagrad(row_wise=True)


def rmsprop():
    return optimizers.RMSprop(clipnorm=1.0)


def averaging():
    return optimizers.SGD(0.1, use_ema=True, gradient_accumulation_steps=2)


def accumulating():
    return optimizers.Adam(gradient_accumulation_steps=3, clipnorm=1.0)


def two_optimizers():
    return {"head_optimizer": adagrad(), "weighted_metrics": ["accuracy"]}


def ranking():
    return {"metrics": ["ndcg@3", "mrr@3"]}


def precision():
    return {"metrics": ["precision@3", "map@3"]}


def first_place():
    return {"metrics": ["precision@1"]}


def sampled_evaluation():
    return {"evaluation": "sampled"}


ADAFACE = {"margin": "adaface", "sub_centers": 2, "interclass_filter": 0.4}
MILD = {"scale": 8.0}  # At scale 64, the rounding of bfloat16 would hide any other difference.
HARD = {"unbiased": True, "neighbours": 2}
SHARED = {"shared_negatives": True, "remove_accidental_hits": True, "activation": "exp"}
SEQUENCE = {"label_shape": (LENGTH,)}
MIXED = {"label_shape": (2,), "targets": ("label_weights", "exclude")}
TARGETS = {**MIXED, "targets": (*MIXED["targets"], "negatives")}
SOFT = {"labels": "float32", "label_shape": (CLASSES,)}

CASES = {
    "partial_fc": Case(head(PartialFC), momentum, labels="int32"),
    "partial_fc_f16": Case(head(PartialFC, compile=two_optimizers), sgd, F16, weighted=True),
    "stored_partial_fc": Case(head(PartialFC, storage="bfloat16"), adam),
    "stored_nce_f16": Case(head(NCE, 5, storage="bfloat16"), row_wise, F16),
    "partial_fc_few_samples_bf16": Case(
        head(PartialFC, 0.005, margin="cosface", **MILD), nesterov, BF16
    ),
    "partial_fc_tied_float_labels": Case(head(PartialFC, tied=True), adamw, labels="float32"),
    "partial_fc_every_class_f16": Case(
        head(PartialFC, 1.0, sharded=True), adagrad, F16, dense=True
    ),
    "adaface_sub_centers_bf16": Case(head(PartialFC, **ADAFACE, **MILD), row_wise, BF16),
    "unbiased_neighbours": Case(head(PartialFC, **HARD), sgd, targets=("negatives",)),
    "replicas_sharded_neighbours": Case(
        head(PartialFC, sharded=True, **HARD), sgd, replicas=2, **TARGETS
    ),
    "nce": Case(head(NCE, 5, noise=COUNTS), sgd),
    "nce_several_labels_bf16": Case(
        head(NCE, 5, remove_accidental_hits=True), amsgrad, BF16, label_shape=(2,), weighted=True
    ),
    "nce_two_inputs_ragged": Case(head(NCE, 5, inputs=2), adagrad, labels="ragged"),
    "nce_shared_sparse": Case(head(NCE, 5, **SHARED), sgd, labels="sparse"),
    "nce_shared_bf16": Case(head(NCE, 5, shared_negatives=True), row_wise, BF16),
    "nce_shared_tied_sequence_f16": Case(
        head(NCE, 5, tied=True, sequence=True, **SHARED), adam, F16, **SEQUENCE
    ),
    "sampled_softmax_f16": Case(
        head(SampledSoftmax, 7, compile=sampled_evaluation), nesterov, F16, labels="float32"
    ),
    "sampled_softmax_tied_sequence_bf16": Case(
        head(SampledSoftmax, 7, tied=True, sequence=True), adamw, BF16, **SEQUENCE
    ),
    "sampled_softmax_rmsprop": Case(head(SampledSoftmax, 7, noise=COUNTS), rmsprop, dense=True),
    "partial_fc_averaging": Case(head(PartialFC), averaging, dense=True),
    "linear_softmax": Case(
        head(LinearSoftmax, label_smoothing=0.1), adam, weighted=True, dense=True
    ),
    "linear_softmax_tied_bf16": Case(head(LinearSoftmax, tied=True), momentum, BF16, dense=True),
    "in_batch_targets_bf16": Case(
        head(SampledSoftmax, 7, in_batch=True, scale=4.0, compile=ranking), sgd, BF16, **TARGETS
    ),
    "capped_targets": Case(
        head(LinearSoftmax, soft_cap=9.0, compile=ranking), sgd, dense=True, **MIXED
    ),
    "sigmoid_ragged": Case(
        head(LinearSigmoid, compile=first_place), adam, labels="ragged", dense=True
    ),
    "sigmoid_sampled_bf16": Case(
        head(LinearSigmoid, 40, noise=COUNTS, compile=precision), row_wise, BF16, **TARGETS
    ),
    "replicas_sigmoid_sharded_f16": Case(
        head(LinearSigmoid, sharded=True, compile=first_place), sgd, F16, 2, dense=True
    ),
    "replicas_sharded_targets": Case(head(PartialFC, sharded=True), sgd, replicas=2, **MIXED),
    "head_loss_f16": Case(head_loss(NCE, 5, use_bias=False), row_wise, F16, weighted=True),
    "head_loss": Case(head_loss(SampledSoftmax, 7), amsgrad),
    "composed": Case(composed(MarginCrossEntropy), nesterov),
    "focal_ragged": Case(head(Focal, compile=precision), momentum, labels="ragged"),
    "replicas_composed_f16": Case(composed(CrossEntropy, from_logits=True), amsgrad, F16, 2),
    "towers_f16": Case(towers(), amsgrad, F16, weighted=True),
    "replicas_towers": Case(towers(symmetric=True), sgd, replicas=2),
    "sampler": Case(sampler(4 * BATCH), sgd),
    "sampler_few_samples_bf16": Case(sampler(BATCH // 2), sgd, BF16),
    "cross_entropy_hardest": Case(
        cross_entropy(pooled, softmax, hardest=0.5), sgd, labels="float32", weighted=True
    ),
    "cross_entropy_hardest_bf16": Case(
        cross_entropy(logits, from_logits=True, hardest=0.5, label_smoothing=0.1), sgd, BF16
    ),
    "cross_entropy_probabilities_f16": Case(
        cross_entropy(sigmoid, label_smoothing=0.1, reduction="sum"),
        sgd,
        F16,
        label_shape=(1,),
        branches=2,
    ),
    "cross_entropy_soft_bf16": Case(cross_entropy(sigmoid, soft_label=True), sgd, BF16, **SOFT),
    "cross_entropy_soft_logits_f16": Case(
        cross_entropy(softmax, soft_label=True, label_smoothing=0.1), amsgrad, F16, **SOFT
    ),
    "margin": Case(margin(reduction="mean_with_sample_weight"), sgd, weighted=True),
    "margin_bf16": Case(margin(margin="cosface"), nesterov, BF16, labels="int32"),
    "own_margin": Case(margin(margin=NormMargin(1.0, 0.3)), sgd),
    "nce_accumulating_f16": Case(head(NCE, 5), accumulating, F16),
    "lookups_bf16": Case(lookups(), amsgrad, BF16),
    "lookups_pooled_f16": Case(lookups(combiner="sqrtn", mask_zero=True), nesterov, F16),
    "replicas_lookups_pooled": Case(lookups(combiner="mean"), row_wise, replicas=2),
    "replicas_lookups_sharded_bf16": Case(
        lookups(combiner="sum", sharded=True), amsgrad, BF16, 2, fetches=1
    ),
    "replicas_adaface": Case(head(PartialFC, margin="adaface"), accumulating, replicas=2),
    "replicas_nce_sharded_f16": Case(head(NCE, 5, sharded=True), adamw, F16, 2, fetches=1),
    "replicas_sampled_softmax_sharded_bf16": Case(
        head(SampledSoftmax, 7, sharded=True), sgd, BF16, 2, fetches=1
    ),
    "replicas_partial_fc_bf16": Case(head(PartialFC, tied=True, **MILD), momentum, BF16, 2),
    "replicas_sharded": Case(
        head(PartialFC, sharded=True, storage="bfloat16"), adamw, replicas=2, weighted=True
    ),
    "replicas_sharded_adaface_f16": Case(head(PartialFC, sharded=True, **ADAFACE), sgd, F16, 2),
    "replicas_sharded_every_class_bf16": Case(
        head(PartialFC, 1.0, sharded=True, **MILD), sgd, BF16, 2, dense=True
    ),
    "replicas_nce": Case(head(NCE, 5), row_wise, replicas=2, labels="float32"),
    "replicas_nce_shared_bf16": Case(head(NCE, 5, **SHARED), sgd, BF16, 2),
    "replicas_sampled_softmax": Case(head(SampledSoftmax, 7), nesterov, replicas=2),
    "replicas_linear_softmax_f16": Case(head(LinearSoftmax), sgd, F16, 2, dense=True),
    "replicas_sampler": Case(sampler(4 * BATCH), sgd, replicas=2),
    "replicas_sampler_sharded_bf16": Case(sampler(2 * BATCH, sharded=True), sgd, BF16, 2),
    "replicas_cross_entropy_hardest": Case(cross_entropy(softmax, hardest=0.5), sgd, replicas=2),
    "replicas_margin_f16": Case(margin(), row_wise, F16, 2),
}
