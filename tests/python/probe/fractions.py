"""Has the name of a standard module, which natively it would hide."""

OURS = True
