from trainer.export.exporting import export_checkpoint  # noqa FORWARD
