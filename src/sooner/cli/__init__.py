"""The command line. Importing it must not import torch, so that `sooner --help` answers at once."""
