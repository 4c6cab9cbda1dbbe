"""The library's updates written three other ways, for `speed.py` to time and to compare."""
