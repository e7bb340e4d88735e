"""Trains one job with ms-swift and with qvltrain, and compares the curves. docs/testing.md shows how."""
