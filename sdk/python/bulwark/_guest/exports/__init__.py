"""A module for each kind of component, with `prepare` for the build, and the classes that componentize-py looks for."""
