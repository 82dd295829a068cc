"""`push_to_hub` cannot gate a repo, so it is open only to what was trained on simulated or open data."""


class GuardedUpload:
    """For the models, the processors, the pipeline and the trainers."""
