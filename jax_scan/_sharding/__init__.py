"""Scans along an axis that is split among devices."""
