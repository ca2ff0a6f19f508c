"""The insides of `HashEmbedding` and `HashEmbeddingBag`.

layer.py      what the two share: their arguments and their public methods
ids.py        reading the ids that users pass
admission.py  how a call finds its rows, and gives rows to new ids
store.py      the other changes to who owns which row: eviction, loading and the user's own
numbering.py  what the store works out from its entries, and keeps so as not to do it again
queue.py      rows in order of a score, for the lowest free row and the least used one
history.py    what is saved beside the entries: the use of each row, totals, and waiting ids
waiting.py    the counts of ids that have no row yet
vectors.py    changes to the weights and to an optimizer's state
pairing.py    keeps the weights with their ids through loads and copies, using the next two
copies.py
owners.py

The table itself is in torchmx/nn/_rows.py, since pickles name it there.
"""
