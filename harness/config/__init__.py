"""From command-line arguments to the checked settings of each run. The only package that uses Hydra."""
