"""Kernel costs that are non-negative and monotone for any parameters, and the files that hold them."""

from jaxsim.costs.attention import AttentionCost, AttentionWork, DecodeAttention, MixedAttention
from jaxsim.costs.calibration import Calibration
from jaxsim.costs.costs import Costs, HeldOutError, Provenance
from jaxsim.costs.curve import Curve
from jaxsim.costs.derived import DerivedTerms, builtin_terms
from jaxsim.costs.kernels import KernelCosts, MeasuredRange, outside_measured_range
from jaxsim.costs.moe import MoeCost, expected_active_experts
from jaxsim.costs.monotone import MonotoneCost
from jaxsim.costs.prefill import PrefillAttention, RampPrefill, ReferencePrefill
from jaxsim.costs.shipped import builtin_costs
from jaxsim.costs.storage import load_costs, save_costs

__all__ = [
    "AttentionCost",
    "AttentionWork",
    "Calibration",
    "Costs",
    "Curve",
    "DecodeAttention",
    "DerivedTerms",
    "HeldOutError",
    "KernelCosts",
    "MeasuredRange",
    "MixedAttention",
    "MoeCost",
    "MonotoneCost",
    "PrefillAttention",
    "Provenance",
    "RampPrefill",
    "ReferencePrefill",
    "builtin_costs",
    "builtin_terms",
    "expected_active_experts",
    "load_costs",
    "outside_measured_range",
    "save_costs",
]
