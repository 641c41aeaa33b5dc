"""Fitting costs to the rows of a kernel profile.

`fit_costs` fits one model's own kernels (`model`, `operators`, `from_pack`), the GPU's pack (`pack`, `corrections`) and
its collectives. `profile_gate` judges the prefill rows, and `fit_derived_terms` fits what no pack measures.
"""
