"""A table owns where its rows lie, their slots and their update."""

from keras_layers.tables._embedding import Embedding
from keras_layers.tables._shards import Shards
from keras_layers.tables._stock_layers import embedding_layers, read_by_rows, table_of
from keras_layers.tables._table import Table, adopted, local_parts, shards_of, source_of
from keras_layers.tables._updates import (
    as_rows,
    is_sharded,
    is_table,
    new_slot,
    step_rows,
    warn_of_whole_tables,
)
