"""Training and evaluating the detectors."""
