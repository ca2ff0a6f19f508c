"""The insides of `HashEmbedding` and `HashEmbeddingBag`.

An id goes from `forward` through layer.py to the table in torchmx/nn/_rows.py, whose numbering.py
finds or gives its row.

layer.py       what the two layers share: their arguments, methods and state
numbering.py   which id owns which row: admission and eviction
ids.py         reading the ids that users pass
history.py     what is saved beside the ids: the use of each row, totals and the policy
waiting.py     the counts of ids that have no row yet
row_index.py   the lowest free rows and the least used ones, kept in the queues of queue.py
vectors.py     starting rows anew, in the weights and in the state of their optimizers
passes.py      the forward passes whose backward passes are still to come
averages.py    keeping a weight average's ids those of the layer that it averages
"""
