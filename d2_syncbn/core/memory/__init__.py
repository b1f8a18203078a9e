"""Fitting several ranks on one GPU. This changes when and where, and never what, they compute."""
