"""Trains one job with ms-swift and with qvltrain, and compares the curves. docs/validation.md shows how."""
