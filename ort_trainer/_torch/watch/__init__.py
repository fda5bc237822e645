"""Follows the Python state that a forward reads. A graph holds that state as it was, and users go on changing it.

- `reads` records the names that the running code uses.
- `walk` follows those names to the `places` that hold the state.
- `watch` tells between steps which places have changed, and `undo` takes back what a trial run wrote.
- `stand_ins` take the place of a value in one run: a `spy` for one that may not matter, `numbers` for one that varies.
"""
