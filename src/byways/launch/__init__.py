"""Launchers, which start the three roles."""
