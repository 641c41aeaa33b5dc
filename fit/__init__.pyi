# ruff: noqa: TID251

from .calibration import Calibrated as Calibrated
from .calibration import calibrate as calibrate
from .kernels.costs import fit_costs as fit_costs
from .kernels.costs import fit_profile as fit_profile
from .kernels.gate import Gate as Gate
from .kernels.gate import profile_gate as profile_gate
from .observation import Measurement as Measurement
from .observation import Observation as Observation
from .profiles.base import Profile as Profile
from .profiles.read import read_profile as read_profile
from .readers import read_observations as read_observations
from .validation import Validation as Validation
from .validation import validate as validate
from .validation.verdicts import Verdict as Verdict
from .validation.verdicts import verdict as verdict
