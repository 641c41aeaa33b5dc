from .document import Report as Report
from .fit import fit_report as fit_report
from .network import network_report as network_report
from .sweep import sweep_report as sweep_report
from .training import training_report as training_report
from .training_plots import plot_traffic as plot_traffic
