"""The user's optimizers and schedulers, apart from how they are split over the workers."""
