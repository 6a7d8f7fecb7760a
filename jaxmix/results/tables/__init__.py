"""Tables for a paper: `layout` is the entry, `fits` and `frames` give the cells, and `formats` writes them."""
