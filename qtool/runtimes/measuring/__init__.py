"""Gathering calibration statistics while a model runs."""
