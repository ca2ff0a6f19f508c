"""The insides of the embedding layers: a layer, a table and a numbering.

An id goes from `forward` through three files to its row:

layer.py      reads the ids, and has the arguments and methods that the three layers share
table.py      the table module, which calls the op and has the state
numbering.py  the op's body: it looks ids up, admits and evicts

The others each do one job for those:

ids.py        converts the ids that users pass
pairing.py    keeps a weight with its ids when it is assigned, swapped or loaded
history.py    the use of each row, the counts of waiting ids and the policy, and their stored form
allocator.py  finds the lowest free rows and the least used ones, with the queue of queue.py
masks.py      picks out ids and rows with few waits for the device
weights.py    resets and adds rows in the weights, their gradients and their optimizers' state
gradients.py  sums the rows of equal ids in a sparse gradient
passes.py     the forward passes whose backward passes are still to come
hooks.py      learns of optimizer steps and of DDP, through torch's global hooks
placement.py  says where the numbering's rows lie in the weight, which `shard` changes
features.py   reads a collection's batch as the keys of one table
kinds.py      keeps each feature of a collection to integers or to strings
averages.py   keeps a weight average's ids those of the layer that it averages

Deltas have these:

deltas.py       makes and applies them
changes.py      keeps track of the rows that have changed
row_hashes.py   proves that the other rows are equal
delta_form.py   the stored form, and whether a delta comes next
delta_state.py  an optimizer's state in one
"""
