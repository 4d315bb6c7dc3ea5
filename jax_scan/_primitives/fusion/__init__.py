"""Puts the work around a scan into its kernel."""
