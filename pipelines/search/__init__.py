"""Many trainings at once on Ray Tune, for searches and ablations."""
