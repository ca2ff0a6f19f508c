"""Converting and checking what users pass: numbers, shapes, dtypes, keys and `out=`."""
