"""The insides of a layer that `shard` has spread over ranks.

Its weight is a DTensor, in even chunks of rows. Its ids are spread by their hash, and each rank
numbers its own with an ordinary `Numbering`, for a share of the rows. A call first asks the ids'
ranks for their rows, and then the rows' ranks for their vectors. A rank's share of the rows starts
as about its chunk. A load at another world size deals the ids anew and leaves every row where it
is, so that weights and optimizers' state are resharded as those of any DTensor are.

table.py      the table module, which has the state, and `spread`, which puts it in a layer
numbering.py  sends ids to their ranks, and has freed rows reset where they lie
placement.py  which rows a rank numbers, and the collectives that deltas need
vectors.py    fetches vectors, and returns their gradients
state.py      writes and reads the state of an unsharded layer, a share on each rank
pieces.py     a vector whose consecutive pieces are on the ranks
"""
