"""Errors, devices, text files and the other small things that every other package uses."""
