"""The NVIDIA back end, in Triton. No tile size or order of summation depends on the batch."""
