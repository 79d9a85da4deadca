"""Reporting on a run: the console, log files, trackers and report.html."""
