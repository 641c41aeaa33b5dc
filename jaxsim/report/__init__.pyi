from .document import Report as Report
from .network import network_report as network_report
