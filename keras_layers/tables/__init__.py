"""A table owns where its rows lie, in what type, their slots and their update."""

from keras_layers.tables._embedding import Embedding
from keras_layers.tables._shards import Shards
from keras_layers.tables._stock_layers import (
    embedding_layers,
    output_table_of,
    read_by_rows,
    saved_in_blocks,
    table_of,
)
from keras_layers.tables._stores import InBlocks, SavedInBlocks
from keras_layers.tables._table import (
    STORAGES,
    Table,
    adopted,
    bounds_of,
    local_parts,
    misfit,
    peculiarity,
    read_block,
    refuse_stock_optimizer,
    shards_of,
    source_of,
    stored_type,
    way_back,
    write_rows,
)
from keras_layers.tables._updates import (
    as_rows,
    is_sharded,
    is_table,
    new_slot,
    step_rows,
    warn_of_whole_tables,
)
