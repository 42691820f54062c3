"""Where a prepared model's error comes from, as plain objects and as a page."""

from qatkit.report.findings import Report
from qatkit.report.reporting import report

__all__ = ["Report", "report"]
