"""Readers of kernel profiles.

Each format has one file with a `Reader`, which recognises its files and reads their rows. `read_profile` gives every
file to the first of `READERS` that recognises it, and gathers the usable rows in a `Profile`.
"""
