from trainer.commands.selftest.checks import faster_settings  # noqa: F401 FORWARD
