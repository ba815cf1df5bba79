"""Scores of saliency maps and of embeddings."""
