"""Keys and values of every kind, and how they are read from what users pass.

kind.py        the interface: all that differs between kinds
tensors.py     integer keys, and values of any dtype
strings.py     string keys and values
tuples.py      keys of several integers
columns.py     finds the kind of a column or a dtype, and works on columns of any kind
convert.py     turns the numbers of lists and arrays into tensors
queries.py     keys to look up, which may be null, categorical or ragged
structure.py   sparse and jagged tensors of keys
padding.py     dense answers for ragged keys
"""
