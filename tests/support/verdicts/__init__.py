"""The parts of `test_verdicts.py`, which checks Bulwark's verdicts against a real service's own books."""
