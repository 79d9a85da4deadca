"""Python imports this at its start if the folder is on PYTHONPATH, so child processes get the device too."""

from tests.simulated import install_if_asked

install_if_asked()
