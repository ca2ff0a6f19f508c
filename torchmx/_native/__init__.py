"""The compiled modules, built from pyx/."""
