"""The bottom layer: console, files, devices, distributed collectives and Lightning's internals."""
