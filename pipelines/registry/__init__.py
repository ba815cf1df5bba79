"""Model versions in MLflow, and which of them is the champion."""
