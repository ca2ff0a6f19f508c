"""What torch is doing with a call (compiling, exporting, transforming), and its private names."""
