"""Commands run on a cluster through the Jobs API of Ray."""
