"""The runtime inside a component.

componentize-py runs `boot.prepare` once, at build time, and saves the interpreter's memory. Every trial starts from
that snapshot: with the dependencies imported, and with the project's own modules compiled but not yet run.
`wit_world` and `componentize_py_*` exist only there.
"""
