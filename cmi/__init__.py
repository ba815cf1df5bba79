"""CMINet's data, network, losses, scores and training loop. Nothing here needs Ray or MLflow."""

__version__ = "0.2.0"
