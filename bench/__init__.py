"""The benchmarks behind `scripts/bench`.

To add one, write a function from a `Rig` to a list of `Figure`s and list it in `catalog.py`.
"""
