from trainer.families import check_clip_length as check_length  # noqa FORWARD
