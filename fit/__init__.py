"""Fitting costs to kernel profiles, validating them against real servers, and calibrating them on those."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
