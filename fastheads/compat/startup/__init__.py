"""The folder that `fastheads run` puts on PYTHONPATH. Python finds sitecustomize.py there."""
