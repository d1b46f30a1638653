"""Transformations of a module, a pass to a file. A pass is a function that edits the module it is given."""
