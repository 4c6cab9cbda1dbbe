"""The library's updates written three other ways, for `speed/tables.py` to time and to compare."""
