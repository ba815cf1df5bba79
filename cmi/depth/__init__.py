"""Disparity from two views: by matching unrectified colour pairs, or by a network for RGB-NIR ones."""
